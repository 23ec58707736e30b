"""A drive's own rates, and what the kernel says that this process has moved."""

import concurrent.futures
import mmap
import os
import random
import tempfile
import time
from pathlib import Path

_REQUEST_BYTES = 2**20
_DEPTH = 32


def kernel_counters() -> dict[str, int]:
    fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return {"read": int(fields["read_bytes"]), "written": int(fields["write_bytes"])}


def measure_rates(folder: str, file_bytes: int = 3 * 2**30) -> dict[str, float]:
    """Bytes a second for direct sequential reads and rewrites, with 32 requests in flight."""
    memory = mmap.mmap(-1, _DEPTH * _REQUEST_BYTES, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(random.randbytes(len(memory)))
    with tempfile.TemporaryDirectory(dir=folder) as own:
        file = os.open(Path(own, "data"), os.O_CREAT | os.O_RDWR | os.O_DIRECT)
        os.posix_fallocate(file, 0, file_bytes)

        def rate(call) -> float:
            def lane(index: int) -> None:
                start = index * _REQUEST_BYTES
                buffer = memoryview(memory)[start : start + _REQUEST_BYTES]
                for offset in range(start, file_bytes, len(memory)):
                    call(file, [buffer], offset)

            began = time.perf_counter()
            with concurrent.futures.ThreadPoolExecutor(_DEPTH) as pool:
                list(pool.map(lane, range(_DEPTH)))
            return file_bytes / (time.perf_counter() - began)

        rate(os.pwritev)
        rates = {"read": rate(os.preadv), "write": rate(os.pwritev)}
        os.close(file)
    return rates
