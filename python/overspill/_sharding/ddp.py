"""Refusing DistributedDataParallel, which would take shards and stored tensors for plain ones."""

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._native import Error
from .._runtime.tracker import find_tracker
from .order import rank_count


@functools.cache
def refuse_ddp() -> None:
    register_module_module_registration_hook(_check)


def _check(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or child is None or rank_count() < 2:
        return
    if any(map(find_tracker, child.parameters())):
        raise Error(
            "an offloaded model cannot be wrapped in DistributedDataParallel, as the stock Trainer "
            "and accelerate do under torchrun. Load it once the process group exists, and it is "
            "sharded and averages its own gradients. Train it with overspill.Trainer or a loop."
        )
