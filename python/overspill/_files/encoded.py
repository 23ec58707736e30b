"""How a quantized weight lies in its files."""

import math
from typing import NamedTuple

import torch

from .._native import DType, FileRange, MatrixForm, ParameterSpec

FLOAT_ENCODINGS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Plane(NamedTuple):
    """Where one tensor of a file starts."""

    path: str
    offset_bytes: int


class Band(NamedTuple):
    """The rows that one tensor of a file gives to each of a weight's matrices."""

    encoding: str  # The name of an `Encoding`.
    rows: int
    # The codes, and then the scales if they are kept apart. Empty if only a config is known.
    planes: tuple[Plane, ...]


class Encoded(NamedTuple):
    """A weight as one matrix, or a stack of them, each of which has every band's rows in turn."""

    shape: tuple[int, ...]  # The parameter's.
    bands: tuple[Band, ...]
    columns: int
    # Each run of a * b stored rows is an a by b grid, and the parameter has the grid's transpose.
    weave: tuple[int, int] = (1, 1)
    is_transposed: bool = False  # Whether the parameter holds the transpose of each matrix.

    @property
    def rows(self) -> int:
        return sum(band.rows for band in self.bands)

    @property
    def matrices(self) -> int:
        return math.prod(self.shape) // (self.rows * self.columns)

    @property
    def grid_rows(self) -> int:
        return math.prod(self.weave)

    @property
    def is_quantized(self) -> bool:
        return any(band.encoding not in FLOAT_ENCODINGS for band in self.bands)

    @property
    def can_be_tiled(self) -> bool:
        is_matrix = self.shape == (self.rows, self.columns) and not self.is_transposed
        return is_matrix and len(self.bands) == 1

    @property
    def nbytes(self) -> int:
        return self.matrices * self.form.bytes

    @property
    def form(self) -> MatrixForm:
        return MatrixForm([band[:2] for band in self.bands], self.columns, self.weave)

    def unless_as_floats(self, float_bytes: int | None) -> "Encoded | None":
        """None if the engine can read it as floats of that size, and they take no more room."""
        return None if float_bytes is not None and float_bytes <= self.nbytes else self

    def tile(self, rows: slice | None) -> "Encoded":
        """Whole grids of a weight that can be tiled. None stands for all of any weight."""
        if rows is None:
            return self
        (band,), count = self.bands, rows.stop - rows.start
        planes = tuple(
            Plane(plane.path, plane.offset_bytes + rows.start * row_bytes)
            for plane, row_bytes in self._planes_of(band)
        )
        return self._replace(
            shape=(count, self.columns), bands=(Band(band.encoding, count, planes),)
        )

    def runs(self) -> list[tuple[Plane, int]]:
        """Where its bytes are and how many, in the order of `form`."""
        parts = [(p, band.rows * size) for band in self.bands for p, size in self._planes_of(band)]
        if len(parts) == 1:
            return [(parts[0][0], self.nbytes)]
        return [
            (Plane(plane.path, plane.offset_bytes + matrix * size), size)
            for matrix in range(self.matrices)
            for plane, size in parts
        ]

    def spec(self, name: str) -> ParameterSpec:
        source = [FileRange(*plane, size, DType.BYTE) for plane, size in self.runs()]
        return ParameterSpec(name, self.nbytes, DType.BYTE, source, False)

    def _planes_of(self, band: Band) -> list[tuple[Plane, int]]:
        """With the bytes that a row takes in each."""
        sizes = MatrixForm([(band.encoding, 1)], self.columns, (1, 1)).row_bytes(0)
        return list(zip(band.planes, sizes, strict=False))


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
