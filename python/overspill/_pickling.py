"""Lets `torch.load` read optimizer state that is larger than memory.

Saved files name `restore` by its module and name, so neither may ever change.
"""

from collections.abc import Sequence

import torch

from . import _interop as interop
from . import _native

_folder = ""


def prefer_folder(folders: Sequence[str]) -> None:
    """Unpickling has no model to ask, so it uses the scratch folder that was named last."""
    global _folder
    _folder = folders[0] if folders else ""


def restore(values: torch.Tensor) -> torch.Tensor:
    """Called on each tensor as soon as it is read, and moves it from RAM to an unnamed file."""
    if not values.is_cpu or values.nbytes != values.untyped_storage().nbytes():
        return values
    if values.dtype not in (torch.float32, torch.bfloat16, torch.int16) or values.numel() == 0:
        return values
    memory = _native.move_to_snapshot(values.data_ptr(), values.nbytes, _folder)
    return interop.as_host_tensor(memory, values)


torch.serialization.add_safe_globals([restore])
