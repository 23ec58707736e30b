"""What `overspill train` was asked to do."""

import dataclasses
import enum
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ..._native import Error, FormatError
from ..settings import ModelSettings
from . import folder

if TYPE_CHECKING:  # It imports PyTorch.
    from ...deepspeed._settings import Settings

FULL_RATE = 2e-5
LORA_RATE = 1e-4


class Schedule(str, enum.Enum):
    COSINE = "cosine"
    LINEAR = "linear"
    CONSTANT = "constant"


class MomentsDtype(str, enum.Enum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


@dataclasses.dataclass(frozen=True)
class TrainSettings(ModelSettings):
    data: Path
    out: Path
    text_field: str | None
    eval_data: str | None
    eval_every: int | None
    steps: int | None
    epochs: float
    batch: int | None
    seq: int | None
    accum: int
    packing: bool
    lr: float | None
    warmup: float
    schedule: Schedule
    weight_decay: float
    clip: float
    seed: int
    lora: int | None
    lora_alpha: float | None
    lora_targets: list[str] | None
    merge: bool
    gradient_checkpointing: bool
    moments_dtype: MomentsDtype
    save_every: int | None
    keep: int
    resume: bool
    deepspeed: Path | None
    given: frozenset[str]  # The settings that were typed, and are not just defaults.
    config: "Settings | None" = None  # What `deepspeed` holds, once it is read.

    def check(self) -> None:
        if not self.epochs > 0:
            raise Error(f"--epochs cannot be {self.epochs}")
        if self.lora_alpha == 0:
            raise Error("--lora-alpha cannot be 0, or the adapter would have no effect")
        for flag, given in {
            "--lora-alpha": self.lora_alpha,
            "--lora-targets": self.lora_targets,
            "--merge": self.merge,
        }.items():
            if given and not self.lora:
                raise Error(f"{flag} needs --lora RANK")
        if not os.path.isfile(self.data):
            raise FormatError(f"--data names {self.data}, which is not a file")
        if self.evaluation is None and self.eval_every:
            raise Error("--eval-every needs --eval-data")
        folder.check(self.out, for_adapter=bool(self.lora) and not self.merge)
        if self.trace is not None and self.trace.parent == self.out:
            self.out.mkdir(parents=True, exist_ok=True)
        super().check()

    @property
    def evaluation(self) -> Path | float | None:
        """A file, or the share of the data to hold out."""
        given = self.eval_data
        if given is None:
            return None
        if os.path.isfile(given):
            return Path(given)
        try:
            share = float(given.removesuffix("%")) / (100 if given.endswith("%") else 1)
        except ValueError:
            share = math.nan
        if not 0 < share < 1:
            raise FormatError(
                f"--eval-data is {given}, which is neither a file nor a fraction between 0 and 1"
            )
        return share

    @property
    def adapted_layers(self) -> list[str]:
        """Empty for all linear layers."""
        names = re.findall(r"[^,\s]+", ",".join(self.lora_targets or []))
        return [] if names == ["all-linear"] else names

    @property
    def peak_rate(self) -> float:
        return self.lr if self.lr is not None else LORA_RATE if self.lora else FULL_RATE

    def learning_rate(self, step: int, steps: int, updates: int) -> float:
        """For `step`, counted from 0, of `steps`. `updates` leaves out those that were skipped."""
        warmup = math.ceil(self.warmup * steps if self.warmup < 1 else self.warmup)
        if self.config is not None and self.config.schedule is not None:
            return self.config.schedule.for_run(steps, warmup).rates(updates, [self.peak_rate])[0]
        if step < warmup:
            return self.peak_rate * (step + 1) / warmup
        progress = (step - warmup) / (steps - warmup)
        if self.schedule is Schedule.COSINE:
            return self.peak_rate * (1 + math.cos(math.pi * progress)) / 2
        return self.peak_rate * (1 - progress if self.schedule is Schedule.LINEAR else 1)

    def step_count(self, rows: int, batch: int) -> int:
        return self.steps or math.ceil(self.epochs * math.ceil(rows / (batch * self.accum)))
