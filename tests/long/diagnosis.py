"""Plants one fault at a time in a healthy job, and checks that the report names it.

The job is LoRA's in outline: frozen fp32 layers, streamed forward and backward, between an input
that takes a gradient and a loss. Its batch is sized, by measurement, for compute to take half as
long again as the transfers. No pinning is planted only on a GPU. The slow disk is the real one,
while another process reads from it; a very fast drive needs `overspill probe` first.
"""

import argparse
import contextlib
import dataclasses
import gc
import json
import mmap
import multiprocessing
import os
import random
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import overspill

MIB = 2**20
COMPUTE_TO_TRANSFER = 1.5
MOST_HOGGING_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class Job:
    device: str
    width: int
    layers: int
    gpu: int  # The budgets, in layers.
    ram: float
    tokens: int = 1
    steps: int = 2
    pinning: str = "on"

    def run(self, folder: str, beside: Callable[[], Any] = contextlib.nullcontext) -> Any:
        """Returns the report."""
        layer_bytes = 4 * self.width**2
        with torch.device(self.device):
            model = nn.Sequential(
                *(nn.Linear(self.width, self.width, bias=False) for _ in range(self.layers))
            ).requires_grad_(False)
            inputs = torch.randn(self.tokens, self.width, requires_grad=True)
        for layer in model:
            layer.weight.mul_(3**0.5)  # Keeps the values away from denormals, which are slow.
        model(inputs).sum().backward()  # PyTorch's own warming up is not the job's compute.
        self.synchronize()
        with mock.patch.dict(os.environ, OVERSPILL_PINNING=self.pinning):
            budgets = {"gpu": self.gpu * layer_bytes, "ram": int(self.ram * layer_bytes)}
            overspill.offload(model, device=self.device, disk=folder, **budgets)
        with beside():
            for _ in range(self.steps):
                model(inputs).sum().backward()
                self.synchronize()
            report = overspill.report(model)
        del model, layer
        gc.collect()
        return report

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.current_stream().synchronize()

    def balanced(self, folder: str, resource: str, moved: str) -> "Job":
        """The same with a batch that hides the transfers."""
        report = self.run(folder)
        streamed = report.placement_bytes["weights"][moved]
        wanted = COMPUTE_TO_TRANSFER * streamed / report.rates[resource] / self.layers
        tokens = 16384 if self.device == "cuda" else 256
        weight = torch.randn(self.width, self.width, device=self.device)
        inputs = torch.randn(tokens, self.width, device=self.device)
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            inputs @ weight
            self.synchronize()
            seconds.append(time.perf_counter() - start)
        return dataclasses.replace(self, tokens=max(16, round(tokens * wanted / min(seconds))))


def hog_disk(folder: str, request: int, started: Any) -> None:
    """Keeps far more reading in flight than overspill does, for a limited time."""
    requests, end = 64, time.monotonic() + MOST_HOGGING_SECONDS
    os.nice(19)  # It is to take the drive, and leave the cores.
    with tempfile.NamedTemporaryFile(dir=folder) as named:
        file = os.open(named.name, os.O_RDWR | os.O_DIRECT)
    buffer = mmap.mmap(-1, request, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(random.randbytes(request))
    for index in range(requests):
        os.pwritev(file, [buffer], index * request)

    def read(index: int) -> None:
        while time.monotonic() < end:
            os.preadv(file, [buffer], index * request)

    threads = [threading.Thread(target=read, args=(index,)) for index in range(requests)]
    for thread in threads:
        thread.start()
    started.set()
    for thread in threads:
        thread.join()


@contextlib.contextmanager
def busy_disk(folder: str, request_bytes: int) -> Iterator[None]:
    context = multiprocessing.get_context("fork")
    started = context.Event()
    process = context.Process(target=hog_disk, args=(folder, request_bytes, started))
    process.start()
    try:
        if not started.wait(20):
            raise SystemExit(f"could not keep the drive of {folder} busy with direct reads")
        yield
    finally:
        process.kill()
        process.join()


def plant_all(device: str, folder: str) -> Iterator[dict[str, Any]]:
    def outcome(name: str, planted: str, job: Job, **options: Any) -> dict[str, Any]:
        report = job.run(folder, **options)
        return {"case": name, "planted": planted, "job": vars(job), "report": report.to_dict()}

    change = dataclasses.replace
    if device == "cuda":
        healthy = Job(device, 4096, 24, gpu=6, ram=64, steps=5).balanced(folder, "to_device", "ram")
        on_disk = Job(device, 2048, 32, gpu=6, ram=8, steps=1).balanced(folder, "disk_read", "disk")
        cramped = change(healthy, gpu=1)
    else:
        healthy = on_disk = Job(device, 2048, 20, gpu=0, ram=7).balanced(
            folder, "disk_read", "disk"
        )
        cramped = change(healthy, ram=1.25)
    yield outcome("healthy", "none", healthy)
    yield outcome(
        "too small a batch", "small_batch", change(healthy, tokens=-(-healthy.tokens // 64))
    )
    yield outcome("no room to prefetch", "no_room_to_prefetch", cramped)
    if device == "cuda":
        yield outcome("no pinning", "no_pinning", change(healthy, pinning="off"))
        yield outcome("healthy, from disk", "none", on_disk)
    slow = change(on_disk, steps=1)
    # Reads that go on to a GPU are smaller, and so easier to crowd out.
    request_bytes = MIB if device == "cuda" else 16 * MIB
    yield outcome("slow disk", "slow_disk", slow, beside=lambda: busy_disk(folder, request_bytes))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", help="on the drive to spill to")
    parser.add_argument("--device", choices=("cuda", "cpu"))
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    os.makedirs(args.folder, exist_ok=True)
    warnings.filterwarnings("ignore", "This run could be faster")

    missed = []
    for result in plant_all(device, args.folder):
        if args.out:
            with args.out.open("a") as file:
                print(json.dumps(result), file=file)
        report = result["report"]
        print(
            f"{result['case']}, {result['job']['tokens']:,} tokens: cause {report['cause']}, "
            f"compute {report['compute_seconds']:.2f} s of {report['wall_seconds']:.2f}",
            *report["advice"],
            sep="\n    ",
            flush=True,
        )
        if report["cause"] != result["planted"]:
            missed.append(result["case"])
    if missed:
        raise SystemExit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
