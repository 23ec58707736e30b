"""Keeping a layer's recomputation inside its block.

Newer transformers checkpoints inside `forward`, so the backward pass would run the layer past its
block, with each operation guarded. That takes Python twice as long.
"""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._torch import private
from .._torch.enclosure import is_running
from .parameter import LeasedParameter
from .saved_weights import Resident, saving_by_reference

_CHECKPOINT = "_gradient_checkpointing_func"


def recompute_in(block: Any) -> None:
    """Call it before each pass, since turning checkpointing on replaces the module's function."""
    attributes = getattr(block.module(), "__dict__", {})
    if (checkpoint := attributes.get(_CHECKPOINT)) and type(checkpoint) is not _InBlock:
        attributes[_CHECKPOINT] = _InBlock(checkpoint, block)


class _InBlock:
    def __init__(self, checkpoint: Callable[..., Any], block: Any) -> None:
        self._checkpoint = checkpoint
        self._block = weakref.ref(block)

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            block = self._block()
            if block is not None and is_running(block.module()):
                function = functools.partial(_run, block, function)
        return self._checkpoint(function, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles get the function that it replaced."""
        return operator.getitem, ([self._checkpoint], 0)


def _run(block: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_running(block.module()):
        return block(function, *args, **kwargs)
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # The first run has its weights already, and must save what the second will.
    leased = (p for p in block.parameters if type(p) is LeasedParameter)
    resident: Resident = {private.storage_address(p): p for p in leased}
    hooks = private.as_internal(saving_by_reference(resident))
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        return function(*args, **kwargs)
