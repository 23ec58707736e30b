"""overspill.save and resume, beside a direct copy of the same bytes between the same tiers."""

import argparse
import concurrent.futures
import mmap
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import overspill

REQUEST_BYTES = 2**20
DEPTH = 32


def seconds(work: Callable[..., object], *args: object) -> float:
    os.sync()  # So that none pays for the one before.
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def direct_copy(memory: mmap.mmap, count: int, source: Path | None, target: Path | None) -> None:
    """Direct I/O with 32 requests in flight, from or to all of `memory` or between two files.

    A target is reserved first and synced last, as a checkpoint is.
    """
    reader = source and os.open(source, os.O_RDONLY | os.O_DIRECT)
    writer = target and os.open(target, os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
    if writer:
        os.posix_fallocate(writer, 0, count)

    def lane(first: int) -> None:
        for offset in range(first, count, DEPTH * REQUEST_BYTES):
            at = first if reader and writer else offset
            buffer = memoryview(memory)[at : at + REQUEST_BYTES]
            if reader:
                os.preadv(reader, [buffer], offset)
            if writer:
                os.pwritev(writer, [buffer], offset)

    with concurrent.futures.ThreadPoolExecutor(DEPTH) as pool:
        list(pool.map(lane, range(0, DEPTH * REQUEST_BYTES, REQUEST_BYTES)))
    if writer:
        os.fsync(writer)
    for descriptor in filter(None, (reader, writer)):
        os.close(descriptor)


def make_job(layers: int, ram: str, scratch: Path) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(layers)))
    optimizer = overspill.AdamW(
        overspill.offload(model, device="cpu", ram=ram, disk=scratch).parameters()
    )
    model(torch.randn(1, 2048)).sum().backward()
    optimizer.step()
    overspill.report(model)
    return model, optimizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="on the drive to measure")
    parser.add_argument("--layers", type=int, default=48, help="48 MiB each")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    count = args.layers * 48 * 2**20
    memory = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    noise = random.randbytes(REQUEST_BYTES)
    while memory.tell() < count:
        memory.write(noise)

    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        spilled, copied = folder / "spilled", folder / "copied"
        direct_copy(memory, count, None, spilled)
        for tier, ram, home in (("RAM", f"{2 * count}", None), ("disk", "1GiB", spilled)):
            job, times = make_job(args.layers, ram, folder), defaultdict(list)
            for _ in range(args.rounds):
                times["save"].append(seconds(overspill.save, folder / "run", *job))
                times["resume"].append(seconds(overspill.resume, folder / "run", *job))
                (folder / "run" / "checkpoint.overspill").unlink()
                times["copy out"].append(seconds(direct_copy, memory, count, home, copied))
                times["copy back"].append(seconds(direct_copy, memory, count, copied, home))
                copied.unlink()
            on_disk = overspill.report(job[0]).placement_bytes["optimizer"]["disk"]
            print(f"{count / 2**30:.1f} GiB in {tier} ({on_disk / 2**30:.1f} GiB of state on disk)")
            rates = {key: sorted(count / s / 1e9 for s in each) for key, each in times.items()}
            for ours, peer in (("save", "copy out"), ("resume", "copy back")):
                shown = [
                    f"{key} {statistics.median(rates[key]):.2f} GB/s "
                    f"({rates[key][0]:.2f} to {rates[key][-1]:.2f})"
                    for key in (ours, peer)
                ]
                share = statistics.median(rates[ours]) / statistics.median(rates[peer])
                print(f"  {shown[0]}, {shown[1]}: {share:.0%}")


if __name__ == "__main__":
    main()
