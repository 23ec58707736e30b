"""The metrics, as an event file for TensorBoard."""

import contextlib
import io
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..._base.extras import require

_NAME = "events.out.tfevents.{}.overspill"
# As transformers' Trainer names them, so that runs of both share their charts.
_TAGS = {
    "loss": "train/loss",
    "learning_rate": "train/learning_rate",
    "grad_norm": "train/grad_norm",
    "eval_loss": "eval/loss",
}


def require_tensorboard(module: str = "summary.writer.record_writer") -> Any:
    return require(f"tensorboard.{module}", "tensorboard", "--report-to tensorboard")


class TensorBoard:
    """SummaryWriter would end the run if the drive filled. This catches up once it can write."""

    def __init__(self, folder: Path, earlier: Iterable[Mapping[str, float | None]]) -> None:
        """Starts from the `earlier` lines, in place of the file that a stopped run left."""
        self._events = io.BytesIO()  # Those that are not in the file yet.
        self._records = require_tensorboard().RecordWriter(self._events)
        self._event = require_tensorboard("compat.proto.event_pb2").Event
        self._size = 0
        folder.mkdir(exist_ok=True)
        for path in folder.glob(_NAME.format("*")):
            path.unlink()
        self._path = folder / _NAME.format(time.time_ns())
        self._queue(file_version="brain.Event:2")
        self.add(*earlier)

    def add(self, *lines: Mapping[str, float | None]) -> None:
        for line in lines:
            values = [
                {"tag": tag, "simple_value": float("nan") if line[key] is None else line[key]}
                for key, tag in _TAGS.items()
                if key in line
            ]
            self._queue(step=line["step"], summary={"value": values})
        with contextlib.suppress(OSError):
            with self._path.open("ab") as file:
                file.truncate(self._size)
                file.write(self._events.getvalue())
            self._size += self._events.tell()
            self._events.truncate(self._events.seek(0))

    def _queue(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
