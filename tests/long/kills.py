"""Kills a job at random moments, resumes it under other budgets, and checks that nothing is lost.

The job saves after every step. Each life must find the last checkpoint that was reported saved, or
a later one, and get the very losses of a run that was never interrupted.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import nn

from overspill import AdamW, offload, resume, save

WIDTH = 256
BUDGETS = ("1MiB", "3MiB", "8MiB")


def steps(ram: str, scratch: Path, checkpoint: Path | None) -> Iterator[tuple[int, float]]:
    """Yields each step's number and loss, once it has been saved."""
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Tanh()) for _ in range(12))
    model = offload(nn.Sequential(*layers), ram=ram, disk=scratch, device="cpu")
    optimizer = AdamW(model.parameters())
    first = 0
    if checkpoint and (checkpoint / "checkpoint.overspill").exists():
        first, state = resume(checkpoint, model, optimizer)
        torch.set_rng_state(state)
    for step in itertools.count(first):
        inputs = torch.randn(8, WIDTH)
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
        if checkpoint:
            save(checkpoint, model, optimizer, (step + 1, torch.get_rng_state()))
        yield step, loss.item()


def live(ram: str, folder: Path, pipe: Connection) -> None:
    for result in steps(ram, folder / "scratch", folder / "checkpoint"):
        pipe.send(result)


def run_and_kill(ram: str, folder: Path, steps_to_live: float) -> list[tuple[int, float]]:
    """Lets one step finish, times the next, and kills the job that many steps later."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=live, args=(ram, folder, theirs))
    child.start()
    theirs.close()
    results = [ours.recv()]
    start = time.perf_counter()
    results.append(ours.recv())
    time.sleep(steps_to_live * (time.perf_counter() - start))
    child.kill()
    child.join()
    try:
        while True:
            results.append(ours.recv())
    except EOFError:
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--folder", help="where to work")
    args = parser.parse_args()
    torch.set_num_threads(1)
    # The first optimizer imports much, which the children then inherit.
    AdamW([torch.zeros(1)])

    generator = random.Random(0)
    losses: dict[int, float] = {}
    leftovers = 0
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        for _ in range(args.kills):
            results = run_and_kill(generator.choice(BUDGETS), folder, 2 * generator.random())
            if results[0][0] <= max(losses, default=-1):
                raise SystemExit(f"step {results[0][0]} was saved, and then lost")
            losses.update(results)
            if left := os.listdir(folder / "scratch"):
                raise SystemExit(f"scratch was left: {left}")
            leftovers += len(os.listdir(folder / "checkpoint")) - 1

        # This job is still updating when the process exits.
        global uninterrupted
        uninterrupted = steps("1MiB", folder / "scratch", None)
        for step, loss in itertools.islice(uninterrupted, max(losses) + 1):
            if losses.get(step, loss) != loss:
                raise SystemExit(f"step {step} had loss {losses[step]}, and not {loss}")
    print(
        f"{args.kills} kills over {max(losses) + 1} steps: every loss is identical, no scratch was "
        f"left, and {leftovers} leftovers waited for the next save to remove them"
    )


if __name__ == "__main__":
    main()
