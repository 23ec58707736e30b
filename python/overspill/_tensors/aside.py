"""Room for values that have left the engine, and that a script still refers to."""

import weakref
from collections import Counter

import torch

from .. import _native
from .._pool import Handle
from .._torch import interop
from .tiling import Tiling

_PARTS_OF_BUDGET = 16
_bytes_in_memory: Counter[torch.device] = Counter()


def has_room(tiling: Tiling, size: int) -> bool:
    """Whether a copy can stay in memory. Otherwise it goes to a file, which takes almost none."""
    return fits(tiling.handle, _bytes_in_memory[tiling.device] + size)


def fits(handle: Handle, size: int) -> bool:
    """Whether so many bytes are few enough to stay beside the budget where the model computes."""
    budget = handle.report().budget_bytes["ram" if handle.pool.device == interop.CPU else "gpu"]
    return size <= budget // _PARTS_OF_BUDGET


def in_memory(values: torch.Tensor) -> torch.Tensor:
    copy = values.clone()
    _bytes_in_memory[copy.device] += copy.nbytes
    weakref.finalize(copy.untyped_storage(), _bytes_in_memory.subtract, {copy.device: copy.nbytes})
    return copy


def in_a_file(values: torch.Tensor, folder: str) -> torch.Tensor:
    own = values.to(interop.CPU, copy=True)
    return interop.as_host_tensor(_native.move_to_snapshot(own.data_ptr(), own.nbytes, folder), own)
