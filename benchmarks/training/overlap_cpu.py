"""How well a step without a GPU overlaps compute with the disk.

A step has two phases: the backward pass, and the update with the next forward pass. Compute is
timed with everything in RAM. The disk's time is the bytes that a phase must move, at the drive's
measured rates. Perfect overlap would take the larger of the two in each phase.
"""

import argparse
import copy
import statistics
import time
from collections import Counter
from pathlib import Path

import torch
import transformers

import overspill

from ..common import drive


def phases(model, optimizer, tokens, steps: int = 3) -> tuple[float, float]:
    """The mean seconds of each phase, in steps that follow one another with no pause."""
    backward, update_and_forward = [], []
    loss = model(input_ids=tokens, labels=tokens).loss
    for _ in range(steps):
        start = time.perf_counter()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        middle = time.perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        backward.append(middle - start)
        update_and_forward.append(time.perf_counter() - middle)
    return statistics.mean(backward), statistics.mean(update_and_forward)


def disk_seconds(model, rates: dict[str, float]) -> tuple[float, float]:
    placed = overspill.report(model).placement_bytes
    weights, gradients, state = (placed[k]["disk"] for k in ("weights", "gradients", "optimizer"))
    return (
        weights / rates["read"] + gradients / rates["write"],
        (2 * weights + gradients + state) / rates["read"] + (weights + state) / rates["write"],
    )


def processor_ticks() -> Counter[str]:
    """Stolen time is a hypervisor's, which may be doing the work of the disk."""
    user, nice, system, idle, waiting, *interrupts, stolen = map(
        int, Path("/proc/stat").read_text().split()[1:9]
    )
    return Counter(
        user=user + nice, kernel=system + sum(interrupts), stolen=stolen, idle=idle + waiting
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="on the drive to spill to")
    parser.add_argument("--ram", default="1.5GiB")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=12,
        num_attention_heads=16,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    tokens = torch.randint(config.vocab_size, (1, args.tokens))
    in_ram = overspill.offload(copy.deepcopy(model), device="cpu", ram="4GiB")
    spilled = overspill.offload(model, device="cpu", ram=args.ram, disk=args.folder)
    jobs = [(each, overspill.AdamW(each.parameters(), 1e-5), tokens) for each in (in_ram, spilled)]
    for job in jobs:
        phases(*job, steps=2)
    print(f"{model.num_parameters():,} fp32 parameters, {args.tokens} tokens, ram={args.ram}")

    ratios = []
    for _ in range(args.rounds):
        disk = disk_seconds(spilled, drive.measure_rates(args.folder, 2**31))
        compute, before = phases(*jobs[0]), processor_ticks()
        step, ticks = sum(phases(*jobs[1])), processor_ticks() - before
        ideal = sum(map(max, compute, disk))
        ratios.append(step / ideal)
        print(
            f"backward: compute {compute[0]:.2f} s, disk {disk[0]:.2f}; "
            f"update and forward: compute {compute[1]:.2f}, disk {disk[1]:.2f}; "
            f"step {step:.2f}, {ratios[-1]:.2f} times {ideal:.2f}"
        )
        print("  cores:", ", ".join(f"{key} {n / ticks.total():.0%}" for key, n in ticks.items()))
    print(f"median {statistics.median(ratios):.2f} times the ideal")


if __name__ == "__main__":
    main()
