"""An encoded weight whose values a converter has moved within its rows."""

import functools
from collections.abc import Sequence

import torch

from .._native import MatrixForm
from .._torch import opaque, private
from .._torch.shuffles import Shuffle, WovenColumns
from . import encoded_products
from .encoded import PIECE_BYTES, EncodedWeight, Fetched
from .tiling import Tiling


class ShuffledWeight(EncodedWeight):
    """`decode` and the kernels' products see it as it is stored, and all else as its parameter."""

    def __init__(
        self, name: str, tiling: Tiling, forms: Sequence[MatrixForm], shuffle: Shuffle
    ) -> None:
        super().__init__(name, tiling, forms, is_transposed=False)
        self.is_matrix = False
        self._shuffle = shuffle

    def _matrices(self, fetched: Fetched, first: int, stop: int) -> torch.Tensor:
        rows = super()._matrices(fetched, first, stop)
        return self._shuffle.undo(rows.view(stop - first, self.form.rows, -1)).flatten(0, 1)

    def linear(
        self, inputs: torch.Tensor, stored: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """It moves no values back, unless rows are transposed and the pass takes derivatives."""
        shuffle = self._shuffle
        if not encoded_products.can_multiply(self, inputs):
            return private.stock_linear(inputs, stored, bias)
        if isinstance(shuffle, WovenColumns):
            return encoded_products.linear(shuffle.as_stored(inputs), stored, bias)
        if private.takes_derivatives():
            return private.stock_linear(inputs, stored, bias)
        outputs = opaque.call(
            functools.partial(self._by_parts, shuffle.rows), inputs, capturable=False
        )
        return outputs if bias is None else outputs + bias.to(outputs.dtype)

    def _by_parts(self, moved: int, inputs: torch.Tensor) -> torch.Tensor:
        """For a stack whose matrices have their first `moved` rows transposed."""
        fetched, rows, columns = self.fetch(self.tiling.tiles[0]), self.form.rows, self.form.columns
        step = max(1, PIECE_BYTES[self.device.type] // (rows * columns * self.like.itemsize))
        vectors, parts = inputs.reshape(-1, columns), []
        for first in range(0, self.matrices, step):
            stop = min(first + step, self.matrices)
            piece = self.decode(fetched, first * rows, stop * rows).view(-1, rows, columns)
            each = vectors.expand(len(piece), -1, -1)
            matrices = piece[:, :moved].view(-1, columns, moved), piece[:, moved:].mT
            parts.append(torch.cat([each @ part for part in matrices], 2).transpose(0, 1))
        return torch.cat(parts, 1).reshape(*inputs.shape[:-1], len(self.like))
