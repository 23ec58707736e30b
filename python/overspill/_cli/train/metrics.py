"""`metrics.jsonl`: a line for each step, written as the step ends."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from ..._native import StorageError
from ..console import say

Line = dict[str, float | None]


def json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


class Metrics:
    def __init__(self, folder: Path, after_step: int) -> None:
        """Keeps the lines up to `after_step`, and drops any that a run wrote beyond it."""
        self.path = folder / "metrics.jsonl"
        self._has_failed = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.truncate(
                    sum(size for size, line in self._read() if (line["step"] or 0) <= after_step)
                )
        except OSError as error:
            raise StorageError(f"cannot write to {self.path}: {error.strerror}") from None

    def append(self, step: int, values: dict[str, float]) -> None:
        """A failure is not worth ending the run for."""
        line = {"step": step} | {name: json_number(value) for name, value in values.items()}
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            if not self._has_failed:
                say(f"Cannot write to {self.path}: {error.strerror}. Training goes on.")
            self._has_failed = True

    def __iter__(self) -> Iterator[Line]:
        return (line for _, line in self._read())

    def _read(self) -> Iterator[tuple[int, Line]]:
        """Each line with its size, up to one that a crash cut short."""
        with self.path.open("rb") as file:
            for raw in file:
                try:
                    line = json.loads(raw)
                except ValueError:
                    return
                if not (raw.endswith(b"\n") and isinstance(line, dict) and "step" in line):
                    return
                yield len(raw), line
