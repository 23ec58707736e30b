"""Guessing which of a sparse layer's neurons will fire."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from .._files.pack import PackedLayer
from .._native import Access, Memory
from .._runtime.runtime import Runtime
from .._tensors.float_products import are_vectors, multiply_vectors
from .._torch import interop, private
from .split_products import resident_address

# The kernel reads the matrix for each. With many more, widening it once for PyTorch is the faster.
_MOST_TOKENS_FOR_VECTOR_PRODUCTS = 32


class Predictor:
    """Scores neurons with two thin matrices and a bias, which are the engine's from `first` on."""

    def __init__(self, runtime: Runtime, first: int, layer: PackedLayer) -> None:
        self._runtime = runtime
        self._first = first
        shapes = (layer.rank, layer.width), (layer.neurons, layer.rank), (layer.neurons,)
        likes = (
            torch.empty(shape, dtype=part.dtype, device="meta")
            for shape, part in zip(shapes, (layer.a, layer.b, layer.c), strict=True)
        )
        self._layouts = [interop.layout_of(like, runtime.device) for like in likes]

    def addresses(self) -> Sequence[int] | None:
        """If all its parts are on the GPU. In a split pass they can be used there with no lease."""
        found = [resident_address(self._runtime.handle, self._first + part) for part in range(3)]
        return found if all(found) else None

    def __call__(self, inputs: torch.Tensor, addresses: Sequence[int] | None) -> torch.Tensor:
        """Holds one at a time, which is all that the smallest budget has room for."""
        for part in 0, 1:
            inputs = self._multiply(inputs, self._fetch(part, addresses))
        return inputs.add_(self._fetch(2, addresses))

    def _multiply(self, inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        most = 1 if matrix.dtype == inputs.dtype else _MOST_TOKENS_FOR_VECTOR_PRODUCTS
        if are_vectors(inputs, matrix.shape[1]) and inputs.numel() <= most * matrix.shape[1]:
            return multiply_vectors(self._runtime.handle, inputs, matrix)
        return functional.linear(inputs, matrix.to(inputs.dtype))

    def _fetch(self, part: int, addresses: Sequence[int] | None) -> torch.Tensor:
        if addresses:
            return interop.as_tensor(Memory.unowned(addresses[part]), self._layouts[part])
        stream = private.current_stream(self._runtime.device)
        memory = self._runtime.handle.fetch_weight(self._first + part, Access.READ, stream, False)
        return interop.as_tensor(memory, self._layouts[part])
