"""Checking that a checkpoint is of this model."""

from collections.abc import Collection

import torch

from .._native import FormatError
from . import live
from .entry import Form
from .manifest import Manifest


def mismatch(saved: Manifest, cause: str) -> FormatError:
    return FormatError(
        f"cannot resume from {saved.path}: {cause}. Set the model and optimizer up as they were "
        "when it was saved."
    )


def check_same_names(saved: Manifest, theirs: Collection[str], ours: Collection[str]) -> None:
    for name in (name for name in ours if name not in theirs):
        raise mismatch(saved, f"it has nothing for {name or 'the model itself'}")
    for name in (name for name in theirs if name not in ours):
        raise mismatch(saved, f"it has {name or 'extra state'}, which this model lacks")


def check_form(saved: Manifest, index: int, like: torch.Tensor, in_engine: bool) -> None:
    """An ordinary tensor can be filled in any order, and the engine's only as it is laid out."""
    entry, form = saved.tensors[index], Form.of(like)
    if entry.form != (form if in_engine else form._replace(order=entry.form.order)):
        raise mismatch(saved, f"{entry.name} is {entry.form} there, and {form} here")


def match_weights(
    saved: Manifest, weights: dict[str, torch.Tensor], with_optimizer: bool
) -> dict[int, torch.Tensor]:
    """The tensors to fill, by the index of their saved values."""
    names = dict.fromkeys(
        n for n in saved.model if with_optimizer or not n.startswith(live.OUTSIDE)
    )
    check_same_names(saved, names, weights)
    for name, tensor in weights.items():
        held = live.held_in_engine(tensor)
        check_form(saved, saved.model[name], held[0].like if held else tensor, held is not None)
    return {saved.model[name]: tensor for name, tensor in weights.items()}
