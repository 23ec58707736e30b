"""What bounds decoding: the link's rate, and the bytes that have to cross it and the disk."""

import collections
import time
from typing import Any

from .job import Job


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
