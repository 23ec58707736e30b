"""`metrics.jsonl`: a line for each step, written as the step ends."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._base.console import say
from ..._native import StorageError, sync_path
from ..._sharding import roles
from .tensorboard import TensorBoard

Line = dict[str, float | None]


def json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


class Metrics:
    def __init__(self, folder: Path, after_step: int, with_tensorboard: bool = False) -> None:
        """Keeps the lines up to `after_step`, and drops any that a run wrote beyond it."""
        self.path = folder / "metrics.jsonl"
        self._unwritten = b""
        self._board: TensorBoard | None = None
        if roles.rank() > 0:
            return
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                kept = (end for end, line in self._read() if line["step"] <= after_step)
                self._size = file.truncate(max(kept, default=0))
            if with_tensorboard:
                self._board = TensorBoard(folder / "tensorboard", self)
        except OSError as error:
            raise StorageError(
                f"cannot write to {error.filename or self.path}: {error.strerror}"
            ) from None

    def append(self, step: int, values: dict[str, float]) -> None:
        """A failure is not worth ending the run for. The line is tried again with the next."""
        if roles.rank() > 0:
            return
        line: Line = {"step": step} | {name: json_number(value) for name, value in values.items()}
        had_failed = bool(self._unwritten)
        self._unwritten += json.dumps(line).encode() + b"\n"
        self._write(had_failed)
        if self._board is not None:
            self._board.add(line)

    def _write(self, had_failed: bool) -> None:
        try:
            with self.path.open("ab") as file:
                if had_failed and file.tell() > self._size:
                    file.truncate(self._size)
                file.write(self._unwritten)
        except OSError as error:
            if not had_failed:
                say(f"Cannot write to {self.path}: {error.strerror}. Training goes on.")
            return
        self._size += len(self._unwritten)
        self._unwritten = b""

    def sync(self) -> None:
        """Before a checkpoint, since a resumed run does not write these lines again."""
        if self._unwritten:
            self._write(had_failed=True)
        with contextlib.suppress(StorageError):
            sync_path(self.path)

    def __iter__(self) -> Iterator[Line]:
        return (line for _, line in self._read())

    def _read(self) -> Iterator[tuple[int, Any]]:
        """Each whole line of ours, with the offset of its end."""
        end = 0
        with self.path.open("rb") as file:
            for raw in file:
                end += len(raw)
                try:
                    line = json.loads(raw)
                except ValueError:
                    continue
                if (
                    raw.endswith(b"\n")
                    and isinstance(line, dict)
                    and isinstance(line.get("step"), int)
                ):
                    yield end, line
