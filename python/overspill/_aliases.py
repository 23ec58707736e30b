"""Telling whether anything else refers to a parameter's memory."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import torch

from . import _torch_private as private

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
    return {
        parameter
        for group in by_storage.values()
        if private.tensors_on_storage(group[0]) <= len(group) and not overlapping(group)
        for parameter in group
    }


def _end_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + tensor.nbytes
