"""A process for one system. It starts ahead of its turn, so that importing delays nothing."""

import importlib
import multiprocessing
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from ...common import gpu_memory
from ...common.memory_cap import Cap
from .job import Job, Result

_SIDES = {"overspill": "own", "llama.cpp": "peer"}
SYSTEMS = tuple(_SIDES)
_SAMPLE_SECONDS = 0.1


def _serve(system: str, cap: Cap | None, pipe: Connection) -> None:
    Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this one is to end.
    if cap:
        cap.join()
    side = importlib.import_module(f"{__package__}.{_SIDES[system]}")
    pipe.send(None)
    for result in side.run(pipe.recv()):
        pipe.send(result)
    os._exit(0)  # Faster than freeing each object.


class Worker:
    def __init__(self, system: str, cap: Cap | None) -> None:
        self.system = system
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self._process = context.Process(target=_serve, args=(system, cap, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def run(self, job: Job) -> Iterator[Result]:
        """Each result has the most GPU memory that the process had held by then."""
        gpu, peak_bytes = gpu_memory.Meter(bool(job.gpu_bytes)), 0
        try:
            self._pipe.recv()
            self._pipe.send(job)
            while True:
                while not self._pipe.poll(_SAMPLE_SECONDS):
                    peak_bytes = max(peak_bytes, gpu.used_bytes())
                result = self._pipe.recv()
                peak_bytes = max(peak_bytes, gpu.used_bytes())
                yield result | {
                    "system": self.system,
                    "gpu_bytes": peak_bytes,
                    "device": gpu.device,
                }
        except (EOFError, ConnectionError):
            self._process.join()

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    def close(self) -> None:
        self._process.kill()
        self._process.join()
