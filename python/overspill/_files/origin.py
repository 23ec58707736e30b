"""Where a weight's first values come from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._native import FileRange, ParameterSpec
from .._torch.interop import DTYPES
from .encoded import Encoded


class Range(NamedTuple):
    path: str
    offset_bytes: int
    elements: int
    dtype: torch.dtype


def slice_ranges(ranges: Sequence[Range], begin: int, end: int) -> list[Range]:
    """Elements `begin` up to `end` of ranges laid end to end."""
    parts, start = [], 0
    for part in ranges:
        skip, stop = max(0, begin - start), min(part.elements, end - start)
        if stop > skip:
            offset = part.offset_bytes + skip * part.dtype.itemsize
            parts.append(Range(part.path, offset, stop - skip, part.dtype))
        start += part.elements
    return parts


class Origin(NamedTuple):
    """Ranges of files that the engine reads in place, or else a way to get the values."""

    like: torch.Tensor  # On the meta device, with the geometry to keep.
    ranges: Sequence[Range]
    values: Callable[[], torch.Tensor]
    # If the engine keeps it so. Unless its files have it so, `values` gives its bytes.
    encoded: Encoded | None = None

    @classmethod
    def of(cls, parameter: torch.Tensor) -> "Origin":
        return cls(torch.empty_like(parameter, device="meta"), [], parameter.detach)

    def spec(self, name: str, rows: slice | None) -> ParameterSpec:
        begin, end = 0, self.like.numel()
        if rows is not None:
            name = f"{name}[{rows.start}:{rows.stop}]"
            begin, end = rows.start * self.like.stride(0), rows.stop * self.like.stride(0)
        if self.encoded is not None:
            return self.encoded.tile(rows).spec(name)
        return self.spec_of_run(name, begin, end)

    def spec_of_run(self, name: str, begin: int, end: int) -> ParameterSpec:
        source = [
            FileRange(part.path, part.offset_bytes, part.elements, DTYPES[part.dtype])
            for part in slice_ranges(self.ranges, begin, end)
        ]
        return ParameterSpec(name, end - begin, DTYPES[self.like.dtype], source, False)
