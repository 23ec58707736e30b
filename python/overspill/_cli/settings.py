"""What `overspill train` was asked to do."""

import dataclasses
import enum
import math
import os
import shutil
import tempfile
from pathlib import Path

from .._native import Error, FormatError, StorageError, format_bytes


class Schedule(str, enum.Enum):
    COSINE = "cosine"
    LINEAR = "linear"
    CONSTANT = "constant"


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    model: str
    data: Path
    out: Path
    text_field: str | None
    steps: int | None
    epochs: float
    batch: int
    seq: int | None
    accum: int
    lr: float
    warmup: float
    schedule: Schedule
    weight_decay: float
    clip: float
    seed: int
    dtype: str | None
    gradient_checkpointing: bool
    random_weights: bool
    trace: Path | None
    gpu: str
    ram: str
    disk: list[Path] | None
    device: str | None

    def check(self) -> None:
        """Finds the mistakes that need no model."""
        for name in ("epochs", "lr", "warmup", "weight_decay", "clip"):
            value = getattr(self, name)
            if not math.isfinite(value) or (name == "epochs" and value <= 0):
                raise Error(f"--{name.replace('_', '-')} cannot be {value}")
        if not os.path.isfile(self.data):
            raise FormatError(f"--data names {self.data}, which is not a file")
        _check_writable("--out", self.out, self._existing_part_of_out())
        if self.trace is not None:
            if self.trace.parent == self.out:
                self.out.mkdir(parents=True, exist_ok=True)
            _check_writable("--trace", self.trace, self.trace.parent)

    def check_room_for_output(self, weight_bytes: int) -> None:
        free = shutil.disk_usage(self._existing_part_of_out()).free
        if free < 2 * weight_bytes:
            raise StorageError(
                f"saving the model needs up to {format_bytes(2 * weight_bytes)}, but {self.out} "
                f"has {format_bytes(free)} free. Free some space, or choose another --out."
            )

    def _existing_part_of_out(self) -> Path:
        for path in (self.out, *self.out.absolute().parents):
            try:
                path.stat()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                raise StorageError(
                    f"cannot write to {self.out} (--out): {error.strerror}"
                ) from None
            return path
        return self.out

    def learning_rate(self, step: int, steps: int) -> float:
        """For `step`, counted from 0, of `steps`."""
        warmup = math.ceil(self.warmup * steps if self.warmup < 1 else self.warmup)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        progress = (step - warmup) / (steps - warmup)
        if self.schedule is Schedule.COSINE:
            return self.lr * (1 + math.cos(math.pi * progress)) / 2
        return self.lr * (1 - progress if self.schedule is Schedule.LINEAR else 1)


def _check_writable(flag: str, path: Path, folder: Path) -> None:
    try:
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        raise StorageError(f"cannot write to {path} ({flag}): {error.strerror}") from None
