"""What both systems are asked to do, and how their steps are timed."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...common.processes import process_figure

GIB = 2**30
Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Work:
    """A step is one token for each sequence or, for a prompt, all of a new prompt."""

    name: str  # one, batch or prompt.
    tokens: np.ndarray  # By step, sequence and position.
    warm_up_steps: int
    # With a text, decoding starts from it and is greedy, and `tokens` only counts the steps.
    text: list[int] | None = None

    @property
    def tokens_per_step(self) -> int:
        return self.tokens[0].size


@dataclasses.dataclass(frozen=True)
class Job:
    path: Path
    works: list[Work]
    gpu_bytes: int  # For the whole process. 0 where the CPU computes.
    cap_bytes: int | None  # For the whole process, with its page cache.
    settings: dict[str, Any]  # The system's own.
    profiles: bool = False


def random_tokens(vocabulary: int, steps: int, sequences: int, length: int) -> np.ndarray:
    """No step repeats another's tokens, unless the vocabulary is too small for that."""
    generator = np.random.default_rng([sequences, length])
    return np.resize(generator.permutation(vocabulary), (steps, sequences, length))


class Clock:
    """Is told of the end of each step, and of the end of the warm-up."""

    def __init__(
        self,
        work: Work,
        moved_bytes: Callable[[], dict[str, int]] = dict,
        busy_seconds: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self._work = work
        self._own_counters = moved_bytes
        self._busy_seconds = busy_seconds
        self._began = time.perf_counter()
        self._ends: list[float] = []

    @property
    def is_warm(self) -> bool:
        return bool(self._ends)

    @property
    def timed_steps(self) -> int:
        return max(len(self._ends) - 1, 0)

    def seconds(self) -> float:
        """Of the warm-up, and after it of the timed steps."""
        return time.perf_counter() - (self._ends[0] if self._ends else self._began)

    def end_warm_up(self) -> None:
        self._warm_up_seconds = self.seconds()
        self._counted, self._busy = self._counters(), self._busy_seconds()
        self._ends.append(time.perf_counter())

    def end_step(self, since_warm_up: float | None = None) -> None:
        """Now, or so many seconds after the warm-up."""
        if self.is_warm:
            now = time.perf_counter()
            self._ends.append(now if since_warm_up is None else self._ends[0] + since_warm_up)

    def result(self) -> Result:
        seconds = [end - start for start, end in itertools.pairwise(self._ends)]
        tokens = len(seconds) * self._work.tokens_per_step
        return {
            "work": self._work.name,
            "tokens_per_step": self._work.tokens_per_step,
            "tokens_per_second": tokens / sum(seconds),
            "step_seconds": {
                "count": len(seconds),
                "median": statistics.median(seconds),
                "least": min(seconds),
                "most": max(seconds),
            },
            "warm_up_seconds": self._warm_up_seconds,
            "bytes_per_token": {
                key: (count - self._counted[key]) / tokens
                for key, count in self._counters().items()
            },
            "busy_seconds": {  # In a step.
                key: (busy - self._busy[key]) / len(seconds)
                for key, busy in self._busy_seconds().items()
            },
            "host_bytes": process_figure("self", "status", "VmHWM"),
        }

    def _counters(self) -> dict[str, int]:
        return {"kernel_read": process_figure("self", "io", "read_bytes")} | self._own_counters()
