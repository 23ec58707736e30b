"""How a quantized weight lies in its files."""

from typing import NamedTuple


class Plane(NamedTuple):
    """Where one tensor of a file starts."""

    path: str
    offset_bytes: int


class Band(NamedTuple):
    """The rows that one tensor of a file gives to each of a weight's matrices."""

    encoding: str  # The name of an `Encoding`.
    rows: int
    planes: tuple[Plane, ...]  # The codes, and then the scales if they are kept apart.


class Encoded(NamedTuple):
    """A weight as one matrix, or a stack of them, each of which has every band's rows in turn."""

    shape: tuple[int, ...]  # The parameter's.
    bands: tuple[Band, ...]
    columns: int
    # Each run of a * b stored rows is an a by b grid, and the parameter has the grid's transpose.
    weave: tuple[int, int] = (1, 1)
    is_transposed: bool = False  # Whether the parameter holds the transpose of each matrix.
