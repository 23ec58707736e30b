"""Refusing DistributedDataParallel, which would take shards and stored tensors for plain ones."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._native import Error
from .._runtime.tracker import find_tracker
from .._torch.wrappers import watch_wrappers
from .order import rank_count


def refuse_ddp() -> None:
    watch_wrappers(_check)


def _check(parent: nn.Module, child: nn.Module) -> None:
    if not isinstance(parent, DistributedDataParallel) or rank_count() < 2:
        return
    if any(map(find_tracker, child.parameters())):
        raise Error(
            "an offloaded model cannot be wrapped in DistributedDataParallel, as the stock Trainer "
            "and accelerate do under torchrun. Load it once the process group exists, and it is "
            "sharded and averages its own gradients. Train it with overspill.Trainer or a loop."
        )
