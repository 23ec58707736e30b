"""Lets `torch.load` read optimizer state that is larger than memory.

Saved files name the functions here by their module and name, so neither may ever change.
"""

from pathlib import Path
from typing import Any, NoReturn

import torch

from . import _native
from ._pool import named_scratch_folder
from ._torch import interop


def restore(values: torch.Tensor) -> torch.Tensor:
    """Called on each tensor as soon as it is read, and moves it from RAM to an unnamed file."""
    if not values.is_cpu or values.nbytes != values.untyped_storage().nbytes():
        return values
    if values.dtype not in (torch.float32, torch.bfloat16, torch.int16) or values.numel() == 0:
        return values
    memory = _native.move_to_snapshot(values.data_ptr(), values.nbytes, named_scratch_folder())
    return interop.as_host_tensor(memory, values)


def resume_this_checkpoint_with_overspill_Trainer() -> NoReturn:
    """Without overspill, the error of `torch.load` shows this name, so it says what to do."""
    raise _native.Error(
        "this checkpoint was written by overspill.Trainer, and transformers' Trainer cannot read "
        "its optimizer state. Resume with overspill.Trainer. To take only its weights, load the "
        "folder as a model."
    )


class OnlyForOurTrainer:
    """Loading a file that holds one raises an error."""

    def __reduce__(self) -> tuple[Any, ...]:
        return resume_this_checkpoint_with_overspill_Trainer, ()

    @staticmethod
    def is_in(path: Path) -> bool:
        with path.open("rb") as file:
            return resume_this_checkpoint_with_overspill_Trainer.__name__.encode() in file.read(512)


torch.serialization.add_safe_globals([restore, resume_this_checkpoint_with_overspill_Trainer])
