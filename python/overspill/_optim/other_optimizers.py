"""Advice on what happens in PyTorch's own code, where overspill cannot raise."""

import functools
import warnings
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._runtime.tracker import find_tracker
from .adamw import AdamW
from .settings import parameters_of
from .stock.offloading import keeper_of

_seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _warn_once(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if isinstance(optimizer, AdamW) or optimizer in _seen or keeper_of(optimizer):
        return
    _seen.add(optimizer)
    if any(map(find_tracker, parameters_of(optimizer))):
        warnings.warn(
            f"{type(optimizer).__name__} gives the right result on an offloaded model, but its "
            "state is outside the budget. Pass it to overspill.offload, or use overspill.AdamW.",
            stacklevel=4,
        )


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_warn_once)
