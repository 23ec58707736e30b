"""What a DeepSpeed config asks for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ._schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Auto:
    """What each "auto" in a config stands for. One that is left None is an error to ask for."""

    micro_batch: int | None = None
    accumulation: int | None = None
    clip: float | None = None
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    dtype: torch.dtype | None = None  # Here None switches bf16 and fp16 off.


@dataclasses.dataclass(frozen=True)
class Adam:
    """The `optimizer` block. Its weight decay applies to every parameter, biases included."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled: bool  # If not, `weight_decay` is 0, as it must be in every group.

    def arguments(self) -> dict[str, Any]:
        """For `overspill.AdamW`."""
        return {name: getattr(self, name) for name in ("lr", "betas", "eps", "weight_decay")}


@dataclasses.dataclass(frozen=True)
class Scaling:
    """How the fp16 loss is scaled. The defaults are no scaling."""

    initial: float = 1.0
    dynamic: bool = False
    window: int = 1
    hysteresis: int = 1
    consecutive_hysteresis: bool = False
    least: float = 1.0


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str  # For messages.
    micro_batch: int
    accumulation: int
    counts_micro_batches: bool  # If not, every call of `step` ends an accumulation.
    clip: float  # 0 for none.
    dtype: torch.dtype | None  # Of the weights. None leaves them as they are.
    buffer_dtype: torch.dtype | None
    autocast_bf16: bool
    casts_inputs: bool
    scaling: Scaling
    adam: Adam | None
    schedule: Schedule | None
    stage: int
    drop_last: bool
    offload_arguments: Mapping[str, Any]  # For `overspill.offload` or `overspill.load`.
    given: frozenset[str]  # The dotted keys that have a value of their own, and not "auto".
    unused: tuple[str, ...]
    contents: dict[str, Any] = dataclasses.field(compare=False)  # As they were given.

    @property
    def notice(self) -> str:
        """What to tell the user once, if anything."""
        if not self.unused:
            return ""
        return f"overspill has no use for these settings in {self.name}: {', '.join(self.unused)}"
