"""The engine's own work on tensors, of which PyTorch's dispatcher sees nothing.

A layer that is being recorded for replay must be told of it.
"""

import dataclasses
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch

from .dispatch import address

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")


class _Listening(threading.local):
    listener: Callable[[Callable[..., Any], tuple[torch.Tensor, ...], bool], Any] | None = None


listening = _Listening()
UNRECORDED: set[CodeType] = set()


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function for `call` that fills a new tensor, and needs only addresses."""

    allocate: Callable[[], torch.Tensor]
    launch: Callable[..., None]
    # Puts the addresses of the result and of the operands, whatever their type, among `launch`'s.
    arguments: Callable[..., tuple[Any, ...]]
    # Given a handle and a list of such arguments, all for one dtype, it launches them together.
    launch_each: Callable[..., None] | None = None

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        result = self.allocate()
        self.launch(*self.arguments(address(result), *map(address, operands)))
        return result


def call(function: Callable[..., _Result], *tensors: torch.Tensor, capturable: bool) -> _Result:
    """`function(*tensors)`. A replay calls it again, without the code that led up to it.

    It changes none of `tensors` and keeps none. It returns None, a new tensor or a tuple of them,
    whose shapes depend on shapes alone. A recording keeps `function` until the pool is arranged
    again, so that must hold no lease, and no module except weakly. The layer's resident weights
    stay at their addresses for as long, and are leased during each replay.

    Args:
        capturable: Whether it can be part of a CUDA graph: on a GPU it only allocates with
            PyTorch, and queues work on the stream that is current when it is called.
    """
    if (listener := listening.listener) is None:
        return function(*tensors)
    result: _Result = listener(function, tensors, capturable)
    return result


def unrecorded(function: _Function) -> _Function:
    """Marks bookkeeping that a replay has no need of. It must be the innermost decorator."""
    UNRECORDED.add(function.__code__)
    return function
