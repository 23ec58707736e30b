"""DeepSpeed's loss scale, which keeps fp16 gradients from underflowing."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from .._native import Error
from .._torch import private
from ._settings import Scaling


class LossScale:
    def __init__(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self.value = scaling.initial
        self._patience = scaling.hysteresis
        self._steps_since_overflow = 0

    def unscale_and_clip(self, parameters: Iterable[torch.Tensor], clip: float) -> float:
        """Returns the true norm before clipping. If it is not finite, skip the step."""
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = _norm(gradients) / self.value
        # One factor, which the engine applies in fp32 during the update.
        factor = (min(1, clip / (norm + 1e-6)) if clip else 1) / self.value
        if gradients and math.isfinite(norm) and factor != 1:
            private.scale_each(gradients, factor)
        return norm

    def update(self, overflowed: bool) -> None:
        """After each step, made or skipped."""
        scaling = self._scaling
        if not scaling.dynamic:
            return
        if overflowed:
            self._steps_since_overflow = 0
            if self._patience > 1:
                self._patience -= 1
            elif self.value == scaling.least:
                raise Error(
                    f"the gradients are not finite even at fp16.min_loss_scale ({scaling.least:g})."
                    " Lower the learning rate, or train in bf16."
                )
            else:
                self.value = max(self.value / 2, scaling.least)
            return
        grows = self._steps_since_overflow > 0 and self._steps_since_overflow % scaling.window == 0
        if grows:
            self.value *= 2
        if grows or scaling.consecutive_hysteresis:
            self._patience = scaling.hysteresis
        self._steps_since_overflow += 1

    def state_dict(self) -> dict[str, Any]:
        if not self._scaling.dynamic:
            return {}
        return {"value": self.value, "patience": self._patience, "age": self._steps_since_overflow}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A fixed scale comes from the config alone."""
        if state and self._scaling.dynamic:
            self.value, self._patience = state["value"], state["patience"]
            self._steps_since_overflow = state["age"]


def _norm(gradients: list[torch.Tensor]) -> float:
    """In fp32 at least: the norm of a scaled fp16 gradient is often beyond fp16's range."""
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norms: list[torch.Tensor] = []
    for dtype in dict.fromkeys(g.dtype for g in dense):
        alike = [g for g in dense if g.dtype == dtype]
        norms += private.norm_of_each(alike, 2, dtype=torch.promote_types(dtype, torch.float32))
    return math.hypot(*torch.stack(norms).tolist()) if norms else 0.0
