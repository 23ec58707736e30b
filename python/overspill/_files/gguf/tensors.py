"""Taking a GGUF file's tensors as weights, each once and with the shape that its model needs."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..._native import FormatError, MatrixForm
from ..encoded import FLOAT_ENCODINGS, Band, Encoded, Plane
from .families import family_of
from .header import Gguf, GgufTensor
from .rope import DIVISORS, divides

PLAIN = (1, 1)


class Derived(NamedTuple):
    """A weight that cannot be read in place, since the converter did more than move its values."""

    shape: tuple[int, ...]
    sources: tuple[Encoded, ...]
    undo: Callable[..., torch.Tensor]  # Given the sources' values.


Weights = dict[str, Encoded | Derived]


class Tensors:
    """Hands out those of a file whose names start with `prefix`."""

    def __init__(self, gguf: Gguf) -> None:
        self.prefix = ""
        self._gguf = gguf
        self._family = family_of(gguf)
        self._left = dict(gguf.tensors)
        if divides(gguf, self._family):
            del self._left[DIVISORS]

    def has(self, name: str) -> bool:
        return self.prefix + name in self._left

    def unfuse(self, name: str, rows: dict[str, int], columns: tuple[int, ...]) -> None:
        """Puts tensors with these names and counts of rows in the place of one, if it is there."""
        if not self.has(name):
            return
        fused = self._take(name, (sum(rows.values()), *columns))
        first = 0
        for part, count in rows.items():
            if self.has(part):
                raise FormatError(
                    f"{self._gguf.name} has both {fused.name} and {self.prefix}{part}"
                )
            plane, shape = _from_row(fused, first, math.prod(columns)), (count, *columns)
            self._left[self.prefix + part] = fused._replace(plane=plane, shape=shape)
            first += count

    def drop_layers(self, layers: range) -> None:
        unwanted = {("blk", str(layer)) for layer in layers}
        self._left = {
            n: t for n, t in self._left.items() if tuple(n.split(".")[:2]) not in unwanted
        }

    def band(self, name: str, shape: tuple[int, ...]) -> Band:
        tensor = self._take(name, shape)
        return Band(tensor.encoding, shape[-2], (tensor.plane,))

    def vectors(self, name: str, shape: tuple[int, ...]) -> Band:
        """Each is a matrix of one row."""
        tensor = self._take(name, shape)
        return Band(tensor.encoding, 1, (tensor.plane,))

    def matrix(self, name: str, shape: tuple[int, ...], weave: tuple[int, int] = PLAIN) -> Encoded:
        return Encoded(shape, (self.band(name, shape),), shape[-1], weave)

    def gathered(self, name: str, shape: tuple[int, int], spans: Iterable[range]) -> Encoded:
        """A matrix of these stored rows, in this order."""
        tensor = self._take(name, shape)
        bands = (
            Band(tensor.encoding, len(span), (_from_row(tensor, span.start, shape[1]),))
            for span in spans
        )
        return Encoded(shape, tuple(bands), shape[1])

    def norm(self, name: str, size: int) -> Encoded | Derived:
        stored = self.vector(f"{name}.weight", size)
        return Derived((size,), (stored,), lambda w: w - 1) if self._family.shifts_norms else stored

    def vector(self, name: str, size: int, weave: tuple[int, int] = PLAIN) -> Encoded:
        band = self.vectors(name, (size,))
        if weave == PLAIN:
            return Encoded((size,), (band,), size)
        return Encoded((size,), (band._replace(rows=size),), 1, weave)  # A weave moves rows.

    def linear(
        self,
        module: str,
        name: str,
        shape: tuple[int, int],
        has_bias: bool = False,
        weave: tuple[int, int] = PLAIN,
    ) -> Weights:
        weights: Weights = {f"{module}.weight": self.matrix(f"{name}.weight", shape, weave)}
        if has_bias:
            weights[f"{module}.bias"] = self.vector(f"{name}.bias", shape[0], weave)
        return weights

    def check_all_taken(self) -> None:
        if self._left:
            raise FormatError(
                f"{self._gguf.name} has the tensor {min(self._left)}, which is no part of the "
                f"{self._family.architecture} model that its metadata describes"
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        name = self.prefix + name
        if (tensor := self._left.pop(name, None)) is None:
            raise FormatError(f"{self._gguf.name} has no tensor {name}")
        if _trimmed(tensor.shape) != _trimmed(shape):
            raise FormatError(
                f"{name} in {self._gguf.name} has shape {list(tensor.shape)}, but its metadata "
                f"needs {list(shape)}"
            )
        if len(shape) == 1 and tensor.encoding not in FLOAT_ENCODINGS:
            raise FormatError(
                f"{name} in {self._gguf.name} is in {tensor.encoding}, and a vector must be in a "
                "float type"
            )
        return tensor


def _from_row(tensor: GgufTensor, row: int, columns: int) -> Plane:
    row_bytes = MatrixForm([(tensor.encoding, 1)], columns, PLAIN).bytes
    return Plane(tensor.plane.path, tensor.plane.offset_bytes + row * row_bytes)


def _trimmed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """llama.cpp's tools leave out leading dimensions of 1."""
    return _trimmed(shape[1:]) if shape[:1] == (1,) else shape
