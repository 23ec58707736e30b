"""How a quantized weight lies in its files."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._native import DType, FileRange, MatrixForm, ParameterSpec
from .._torch.interop import DTYPES
from .._torch.shuffles import Shuffle

FLOAT_ENCODINGS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
WHOLE = 0  # As the side of a block.


class Plane(NamedTuple):
    """Where one tensor of a file starts."""

    path: str
    offset_bytes: int


class Scaling(NamedTuple):
    """What a file may choose within a scaled format. See src/formats/scaled.h."""

    block_rows: int
    block_columns: int
    scale_dtype: torch.dtype = torch.float32
    rounding: torch.dtype = torch.float32
    is_extended: bool = False  # Double quantization in NF4 and FP4, or zero points in INT4.

    def for_engine(self) -> tuple[int, int, DType, DType, bool]:
        dtypes = DTYPES[self.scale_dtype], DTYPES[self.rounding]
        return self.block_rows, self.block_columns, *dtypes, self.is_extended


class Band(NamedTuple):
    """The rows that one tensor of a file gives to each of a weight's matrices."""

    encoding: str  # The name of an `Encoding`.
    rows: int
    # The codes, and then any scales that are kept apart. A float stands for its own four bytes.
    # Empty if only a config is known, or if it is packed while loading.
    planes: tuple[Plane | float, ...]
    scaling: Scaling | None = None
    is_scattered: bool = False  # Whether `planes` has those of each matrix in turn.


class Encoded(NamedTuple):
    """A weight as one matrix, or a stack of them, each of which has every band's rows in turn."""

    shape: tuple[int, ...]  # The parameter's.
    bands: tuple[Band, ...]
    columns: int
    # Each run of a * b stored rows is an a by b grid, and the parameter has the grid's transpose.
    weave: tuple[int, int] = (1, 1)
    is_transposed: bool = False  # Whether the parameter holds the transpose of each matrix.
    shuffle: Shuffle | None = None

    @property
    def rows(self) -> int:
        return sum(band.rows for band in self.bands)

    @property
    def matrices(self) -> int:
        return math.prod(self.shape) // (self.rows * self.columns)

    @property
    def is_in_files(self) -> bool:
        return bool(self.bands[0].planes)

    @property
    def is_quantized(self) -> bool:
        return any(band.encoding not in FLOAT_ENCODINGS for band in self.bands)

    @property
    def can_be_tiled(self) -> bool:
        is_matrix = self.shape == (self.rows, self.columns) and not self.is_transposed
        return is_matrix and len(self.bands) == 1 and self.shuffle is None

    @property
    def nbytes(self) -> int:
        return self.matrices * self.form.bytes

    @property
    def form(self) -> MatrixForm:
        return _form(self.bands, self.columns, self.weave)

    def unless_as_floats(self, float_bytes: int | None) -> "Encoded | None":
        """None if the engine can read it as floats of that size, and they take no more room."""
        return None if float_bytes is not None and float_bytes <= self.nbytes else self

    def tile(self, rows: slice | None) -> "Encoded":
        """A multiple of `form.cut_rows` of a weight that can be tiled, or with None all of any."""
        if rows is None:
            return self
        (band,), count = self.bands, rows.stop - rows.start
        planes = tuple(map(_after, band.planes, self._skipped_bytes(rows.start)))
        bands = (band._replace(rows=count, planes=planes),)
        return self._replace(shape=(count, self.columns), bands=bands)

    def spans(self, rows: slice | None) -> list[slice]:
        """Where the bytes of a tile are among those of the whole."""
        if rows is None:
            return [slice(0, self.nbytes)]
        starts = itertools.accumulate(self.form.plane_bytes(0), initial=0)
        sizes = self.tile(rows).form.plane_bytes(0)
        planes = zip(starts, self._skipped_bytes(rows.start), sizes, strict=False)
        return [slice(start + skip, start + skip + size) for start, skip, size in planes]

    def runs(self) -> list[tuple[Plane | float, int]]:
        """Where its bytes are and how many, in the order of `form`."""
        if sum(len(band.planes) for band in self.bands) == 1:
            return [(self.bands[0].planes[0], self.nbytes)]
        form, runs = self.form, list[tuple[Plane | float, int]]()
        sizes = [list(filter(None, form.plane_bytes(i))) for i in range(len(self.bands))]
        for matrix in range(self.matrices if self.is_in_files else 0):
            for band, own in zip(self.bands, sizes, strict=True):
                for i, size in enumerate(own):
                    if band.is_scattered:
                        runs.append((band.planes[matrix * len(own) + i], size))
                    else:
                        runs.append((_after(band.planes[i], matrix * size), size))
        return runs

    def spec(self, name: str) -> ParameterSpec:
        source = [
            FileRange(*at, size, DType.BYTE) if isinstance(at, Plane) else FileRange.constant(at)
            for at, size in self.runs()
        ]
        return ParameterSpec(name, self.nbytes, DType.BYTE, source, False)

    def _skipped_bytes(self, rows: int) -> list[int]:
        """What the first rows take in each plane, which is nothing in one that all rows share."""
        sizes = (
            _form([self.bands[0]._replace(rows=count)], self.columns, (1, 1)).plane_bytes(0)
            for count in (rows, 0)
        )
        return [some - none for some, none in zip(*sizes, strict=True)]


def _form(bands: Sequence[Band], columns: int, weave: tuple[int, int]) -> MatrixForm:
    scalings = [band.scaling and band.scaling.for_engine() for band in bands]
    return MatrixForm([band[:2] for band in bands], columns, weave, scalings)


def _after(plane: Plane | float, size: int) -> Plane | float:
    return Plane(plane.path, plane.offset_bytes + size) if isinstance(plane, Plane) else plane


def stacked(weights: Sequence[Encoded]) -> Encoded | None:
    """As `torch.stack` joins matrices, if they have one form."""
    first = weights[0]
    forms = {(each.shape, each.bands[0]._replace(planes=())) for each in weights}
    if len(forms) > 1 or not all(each.can_be_tiled and 1 in each.weave for each in weights):
        return None
    planes = tuple(plane for each in weights for plane in each.bands[0].planes)
    band = first.bands[0]._replace(planes=planes, is_scattered=True)
    return Encoded((len(weights), *first.shape), (band,), first.columns)


def joined(weights: Sequence[Encoded]) -> Encoded | None:
    """As `torch.cat` joins the rows of matrices, or of stacks."""
    for each in weights:
        if (
            each.shape[-2:] != (each.rows, each.columns)
            or each.is_transposed
            or each.shuffle is not None
            or 1 not in each.weave
        ):
            return None
    *stack, _, columns = weights[0].shape
    bands = tuple(band for each in weights for band in each.bands)
    return Encoded((*stack, sum(band.rows for band in bands), columns), bands, columns)


def mark(parameter: torch.Tensor, encoded: Encoded | None) -> None:
    """Says that the engine keeps this parameter encoded, or will."""
    if encoded is None:
        vars(parameter).pop("_overspill_encoded", None)
    else:
        vars(parameter)["_overspill_encoded"] = encoded


def encoded_of(parameter: torch.Tensor) -> Encoded | None:
    encoded: Encoded | None = vars(parameter).get("_overspill_encoded")
    return encoded


def stored_bytes(parameter: torch.Tensor) -> int:
    """What it takes in the engine."""
    return (encoded_of(parameter) or parameter).nbytes
