"""Reading an optimizer's parameter groups."""

from typing import Any

import torch

from .. import _native
from .._native import Error


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def hyperparameters(group: dict[str, Any], step: int, continues: bool) -> _native.AdamWStep:
    lr, eps, decay = (float(group[key]) for key in ("lr", "eps", "weight_decay"))
    beta1, beta2 = map(float, group["betas"])
    if group.get("amsgrad"):
        raise Error("overspill.AdamW does not support amsgrad. Use torch.optim.AdamW for it.")
    if not (lr >= 0 and eps >= 0 and decay >= 0 and 0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(
            f"Invalid AdamW settings: lr={lr}, eps={eps} and weight_decay={decay} must not be "
            f"negative, and betas=({beta1}, {beta2}) must lie in [0, 1)"
        )
    return _native.AdamWStep(
        lr, beta1, beta2, eps, decay, bool(group.get("maximize")), step, continues
    )


def has_valid_settings(group: dict[str, Any]) -> bool:
    try:
        hyperparameters(group, 1, False)
    except (Error, KeyError, TypeError, ValueError, OverflowError, RuntimeError):
        return False
    return True
