"""What bounds decoding: the disk's rate, the link's, and the bytes that have to cross them."""

import collections
import concurrent.futures
import itertools
import mmap
import os
import time
from pathlib import Path
from typing import Any

from decode_job import Job

_REQUEST_BYTES = 2**20
_DEPTH = 32
_WARM_UP_SECONDS = 1
_TIMED_SECONDS = 4


def disk_rate(files: list[Path]) -> float:
    """Bytes a second for sustained direct reads of the files, in a loop, with 32 MiB in flight.

    The start is left out, since a drive that is throttled allows a burst after a pause.
    """
    memory = mmap.mmap(-1, _DEPTH * _REQUEST_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(bytes(len(memory)))
    opened = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in files]
    requests = itertools.cycle(
        [
            (file, offset)
            for file in opened
            for offset in range(0, os.fstat(file).st_size, _REQUEST_BYTES)
        ]
    )
    start = time.perf_counter() + _WARM_UP_SECONDS

    def lane(index: int) -> int:
        buffer = memoryview(memory)[index * _REQUEST_BYTES : (index + 1) * _REQUEST_BYTES]
        total = 0
        while True:
            file, offset = next(requests)
            size = os.preadv(file, [buffer], offset)
            seconds = time.perf_counter() - start
            if seconds >= _TIMED_SECONDS:
                return total
            total += size if seconds >= 0 else 0

    with concurrent.futures.ThreadPoolExecutor(_DEPTH) as pool:
        rate = sum(pool.map(lane, range(_DEPTH))) / _TIMED_SECONDS
    for file in opened:
        os.close(file)
    return rate


def link() -> dict[str, Any]:
    """The card's name, and the best of several copies to it from pinned memory."""
    import torch

    host = torch.ones(2**30, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(host, device="cuda")
    seconds = []
    for _ in range(8):
        torch.cuda.synchronize()
        began = time.perf_counter()
        target.copy_(host, non_blocking=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return {"device": torch.cuda.get_device_name(), "rate": host.nbytes / min(seconds)}


def dense_limit(job: Job, disk: float | None, link: float | None) -> dict[str, Any] | None:
    """Tokens a second if the budgets held only weights, and the rest moved at the full rate."""
    beyond_gpu = job.model.total_bytes - job.model.lookup_bytes - job.gpu_bytes
    crossings = {"disk": (disk, beyond_gpu - job.ram_bytes), "link": (link, beyond_gpu)}
    limits = [
        {"by": name, "bytes_per_token": size, "tokens_per_second": rate / size}
        for name, (rate, size) in crossings.items()
        if rate and size > 0
    ]
    return min(limits, key=lambda limit: limit["tokens_per_second"], default=None)


def lru(job: Job, routing: list[list[list[int]]]) -> dict[str, Any]:
    """An LRU cache of experts that gets all that the other weights leave of the budgets."""
    model = job.model
    other_bytes = model.total_bytes - model.expert_bytes
    capacity = max(0, job.gpu_bytes + job.ram_bytes - other_bytes) // model.bytes_per_expert
    misses = lru_misses(routing, capacity)
    decoding = [
        (layer, expert)
        for layers in routing[1:]
        for layer, chosen in enumerate(layers)
        for expert in chosen
    ]
    return {
        "capacity": capacity,
        "experts": model.expert_bytes // model.bytes_per_expert,
        "experts_used": len(set(decoding)),
        "uses_per_token": len(decoding) / len(misses[1:]),
        "hit_rate": 1 - sum(misses[1:]) / len(decoding),
        "bytes_per_token": sum(misses[1:]) * model.bytes_per_expert / len(misses[1:]),
        "bytes_in_all": sum(misses) * model.bytes_per_expert + other_bytes,
    }


def lru_misses(routing: list[list[list[int]]], capacity: int) -> list[int]:
    """For each pass. A layer takes its hits first, so a miss never evicts what it still needs."""
    cache: collections.OrderedDict[tuple[int, int], None] = collections.OrderedDict()
    misses = []
    for layers in routing:
        misses.append(0)
        for layer, chosen in enumerate(layers):
            for key in sorted(((layer, expert) for expert in chosen), key=lambda k: k not in cache):
                misses[-1] += key not in cache
                cache[key] = None
                cache.move_to_end(key)
                if len(cache) > capacity:
                    cache.popitem(last=False)
    return misses
