"""Telling whether anything else refers to a parameter's memory."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import TypeVar

import torch

from . import private
from .lenders import is_lender_kept

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


def overlapping(tensors: Iterable[_Tensor]) -> set[_Tensor]:
    """Those that have elements in common with another of them, or may have."""
    found: set[_Tensor] = set()
    furthest: _Tensor | None = None
    for tensor in sorted(tensors, key=lambda each: each.data_ptr()):
        if furthest is not None and tensor.data_ptr() < _end_of(furthest):
            found |= {tensor, furthest}
        if furthest is None or _end_of(tensor) > _end_of(furthest):
            furthest = tensor
    return found


def sole_owners(parameters: Iterable[_Tensor]) -> set[_Tensor]:
    """Those whose memory can be taken away unseen. They may be separate parts of one buffer."""
    by_storage = defaultdict(list)
    for parameter in parameters:
        by_storage[private.storage_identity(parameter)].append(parameter)
    owners = (each for group in by_storage.values() if own_their_storage(group) for each in group)
    return {each for each in owners if not private.is_saved_for_backward(each)}


def has_other_users(tensor: torch.Tensor, known: int = 1) -> bool:
    """Whether its memory can be reached other than through `known` tensors, itself included."""
    return (
        private.users_of_storage(tensor) > known
        or is_lender_kept(tensor)
        or private.is_shared_with_processes(tensor)
    )


def own_their_storage(group: Collection[torch.Tensor]) -> bool:
    """Whether tensors that have one storage are all that do, and are separate parts of it."""
    return (
        bool(group)
        and not has_other_users(next(iter(group)), len(group))
        and (not overlapping(group) or _are_separate_columns(group))
    )


def _are_separate_columns(group: Collection[torch.Tensor]) -> bool:
    """As after splitting a fused matrix, when their rows alternate in memory."""
    forms = {(tensor.dtype, tensor.stride()) for tensor in group}
    strides = next(iter(forms))[1]
    if len(forms) > 1 or len(strides) != 2 or min(strides) != 1:
        return False
    pitch, end = max(strides), 0
    for start, width in sorted(
        (int(tensor.storage_offset()) % pitch, tensor.shape[strides.index(1)]) for tensor in group
    ):
        if start < end:
            return False
        end = start + width
    return end <= pitch


def _end_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + tensor.nbytes
