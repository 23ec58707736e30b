"""What `overspill plan` was asked."""

import dataclasses
import enum
from pathlib import Path

from ..._native import Error
from ..settings import ModelSettings, MomentsDtype, check_writable

_MOST_TOKENS = 2**30
_DEFAULT_RANK = 16


class JobKind(str, enum.Enum):
    TRAIN = "train"
    LORA = "lora"
    GENERATE = "generate"


@dataclasses.dataclass(frozen=True)
class PlanSettings(ModelSettings):
    task: JobKind | None
    batch: int
    seq: int | None
    accum: int
    lora: int | None
    machine: str | None
    plot: Path | None
    moments_dtype: MomentsDtype
    gradient_checkpointing: bool
    verbose: bool

    @property
    def rank(self) -> int | None:
        return self.lora or (_DEFAULT_RANK if self.task is JobKind.LORA else None)

    def check(self) -> None:
        if self.task is JobKind.GENERATE and (self.lora or self.accum > 1):
            raise Error("--lora and --accum are for training, and the task is generate")
        if self.batch * (self.seq or 1) > _MOST_TOKENS:
            raise Error(f"--batch times --seq can be at most {_MOST_TOKENS:,}")
        if self.plot is not None:
            check_writable("--plot", self.plot, self.plot.parent)
        super().check()
