"""What the manifest says of one tensor."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from .._native import Section
from .._torch.interop import dtype_name

_MOST_DIMENSIONS = 64
_DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and "qint" not in str(dtype) and "quint" not in str(dtype)
}


def can_hold(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and tensor.dtype in _DTYPES.values()
        and not (tensor.is_meta or tensor.is_nested)
    )


class Form(NamedTuple):
    """A dense tensor's type, and the order of its elements in memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]  # Its dimensions, from the slowest to change to the fastest.

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        order = list(range(tensor.dim()))
        if not tensor.is_contiguous():
            order.sort(key=tensor.stride, reverse=True)
        return Form(tensor.dtype, tuple(tensor.shape), tuple(order))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self, device: str = "cpu") -> torch.Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def __str__(self) -> str:
        text = f"{dtype_name(self.dtype)} {list(self.shape)}"
        in_order = list(self.order) == sorted(self.order)
        return text if in_order else f"{text} with its dimensions stored as {list(self.order)}"


class ManifestEntry(NamedTuple):
    name: str
    form: Form
    offset: int | None  # None if the values are left to the model's own files.
    checksum: int

    @property
    def section(self) -> Section:
        return Section(self.offset or 0, self.form.nbytes, self.checksum)

    def to_json(self) -> dict[str, Any]:
        dtype = dtype_name(self.form.dtype)
        where = {"offset": self.offset, "checksum": self.checksum}
        return {"name": self.name} | self.form._asdict() | {"dtype": dtype} | where


class EntryFields(NamedTuple):
    """An entry as it is stored."""

    name: str
    dtype: str
    shape: list[int]
    order: list[int]
    offset: int | None
    checksum: int

    def to_entry(self) -> ManifestEntry:
        """Raises ValueError unless every field is in range."""
        name, dtype, shape, order, offset, checksum = self
        if not (
            dtype in _DTYPES
            and len(shape) <= _MOST_DIMENSIONS
            and all(0 <= n < 2**56 for n in (*shape, offset or 0))
            and math.prod(n or 1 for n in shape) < 2**56
            and sorted(order) == list(range(len(shape)))
            and 0 <= checksum < 2**32
            and name.isprintable()
        ):
            raise ValueError("the entry of a tensor is malformed")
        form = Form(_DTYPES[dtype], tuple(shape), tuple(order))
        return ManifestEntry(name, form, offset, checksum)
