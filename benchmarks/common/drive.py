"""A drive's own rates, and what the kernel says that this process has moved."""

import concurrent.futures
import functools
import itertools
import mmap
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_REQUEST_BYTES = 2**20
_DEPTH = 32
_WARM_UP_SECONDS = 1


def kernel_counters() -> dict[str, int]:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return {"read": int(fields["read_bytes"]), "written": int(fields["write_bytes"])}


def measure_rates(folder: str, file_bytes: int = 3 * 2**30) -> dict[str, float]:
    """Bytes a second for direct sequential reads and rewrites, with 32 requests in flight."""
    buffers = _lane_buffers()
    with tempfile.TemporaryDirectory(dir=folder) as own:
        file = os.open(Path(own, "data"), os.O_CREAT | os.O_RDWR | os.O_DIRECT)
        os.posix_fallocate(file, 0, file_bytes)

        def lane(call, index: int) -> int:
            offsets = range(index * _REQUEST_BYTES, file_bytes, _DEPTH * _REQUEST_BYTES)
            return sum(call(file, [buffers[index]], offset) for offset in offsets)

        def rate(call) -> float:
            began = time.perf_counter()
            return _run_lanes(functools.partial(lane, call)) / (time.perf_counter() - began)

        rate(os.pwritev)
        rates = {"read": rate(os.preadv), "write": rate(os.pwritev)}
        os.close(file)
    return rates


def sustained_read_rate(files: list[Path], seconds: float = 4) -> float:
    """Bytes a second for direct reads of the files, in a loop, with 32 requests in flight.

    The start is left out, since a drive that is throttled allows a burst after a pause.
    """
    buffers = _lane_buffers()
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
        total = 0
        while True:
            file, offset = next(requests)
            size = os.preadv(file, [buffers[index]], offset)
            elapsed = time.perf_counter() - start
            if elapsed >= seconds:
                return total
            total += size if elapsed >= 0 else 0

    rate = _run_lanes(lane) / seconds
    for file in opened:
        os.close(file)
    return rate


def _lane_buffers() -> list[memoryview]:
    memory = mmap.mmap(-1, _DEPTH * _REQUEST_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(random.randbytes(len(memory)))
    whole = memoryview(memory)
    return [whole[at : at + _REQUEST_BYTES] for at in range(0, len(whole), _REQUEST_BYTES)]


def _run_lanes(lane: Callable[[int], int]) -> int:
    """Runs them all at once, and adds up the bytes that they moved."""
    with concurrent.futures.ThreadPoolExecutor(_DEPTH) as pool:
        return sum(pool.map(lane, range(_DEPTH)))
