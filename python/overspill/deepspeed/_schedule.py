"""DeepSpeed's warm-up schedules."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._native import FormatError


class SchedulerType(str, enum.Enum):
    CONSTANT = "WarmupLR"
    LINEAR = "WarmupDecayLR"
    COSINE = "WarmupCosineLR"


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The `scheduler` block. A length is None while it is "auto": see `for_run`."""

    source: str  # For messages.
    kind: SchedulerType
    warmup_steps: int | None
    total_steps: int | None
    logarithmic: bool
    # One value for all parameter groups, or one each. With no peak, it is the optimizer's rate.
    start_rates: tuple[float, ...] = (0.0,)
    peak_rates: tuple[float, ...] = ()
    # The cosine schedule's ends, as fractions of the optimizer's rate.
    start_fraction: float = 0.0
    end_fraction: float = 0.0

    def for_run(self, total_steps: int, warmup_steps: int) -> "Schedule":
        """Fills in the lengths that are "auto"."""
        return dataclasses.replace(
            self,
            total_steps=total_steps if self.total_steps is None else self.total_steps,
            warmup_steps=warmup_steps if self.warmup_steps is None else self.warmup_steps,
        )

    def rates(self, updates: int, optimizer_rates: Sequence[float]) -> list[float]:
        """Each group's rate for the next update, when `updates` have been made."""
        fraction = self._fraction_of_peak(updates)
        if self.kind is SchedulerType.COSINE:
            return [rate * fraction for rate in optimizer_rates]
        groups = len(optimizer_rates)
        starts = self._for_each(groups, self.start_rates, "warmup_min_lr")
        peaks = self._for_each(groups, self.peak_rates or optimizer_rates, "warmup_max_lr")
        return [
            start + (peak - start) * fraction for start, peak in zip(starts, peaks, strict=True)
        ]

    def _fraction_of_peak(self, updates: int) -> float:
        if self.warmup_steps is None or self.total_steps is None:
            key = "warmup_num_steps" if self.warmup_steps is None else "total_num_steps"
            raise FormatError(
                f"in {self.source}, scheduler.params.{key} is 'auto', but nothing here says what "
                "it should be. Give its value."
            )
        # DeepSpeed's count starts after the first update, so two updates have the lowest rate.
        if updates == 0:
            return 0.0
        step, warmup = updates - 1, max(2, self.warmup_steps)
        if step < warmup:
            rise = math.log(step + 1, warmup) if self.logarithmic else step / warmup
            return self.start_fraction + (1 - self.start_fraction) * rise
        span = max(1, self.total_steps - warmup)
        if self.kind is SchedulerType.COSINE:
            wave = (1 + math.cos(math.pi * min(1, (updates - warmup) / span))) / 2
            return self.end_fraction + (1 - self.end_fraction) * wave
        return max(0, self.total_steps - step) / span if self.kind is SchedulerType.LINEAR else 1.0

    def _for_each(self, groups: int, rates: Sequence[float], key: str) -> list[float]:
        if len(rates) not in (1, groups):
            raise FormatError(
                f"in {self.source}, scheduler.params.{key} has {len(rates)} rates for {groups} "
                "parameter groups. Give one rate, or one for each group."
            )
        return list(rates) * (groups // len(rates))


class Scheduler:
    """Sets an optimizer's rates from a schedule, with the methods of DeepSpeed's schedulers."""

    def __init__(self, optimizer: torch.optim.Optimizer, schedule: Schedule) -> None:
        self.optimizer = optimizer
        self._schedule = schedule
        self._optimizer_rates = [
            float(group.setdefault("initial_lr", group["lr"])) for group in optimizer.param_groups
        ]
        self.step(-1)

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration: int = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def get_lr(self) -> list[float]:
        return self._schedule.rates(self.last_batch_iteration + 1, self._optimizer_rates)

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step(state["last_batch_iteration"])
