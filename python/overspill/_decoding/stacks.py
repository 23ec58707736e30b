"""The matrices of a layer's experts, and products with them outside the engine's loop."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .._native import Access, MatrixForm, Memory
from .._runtime.tracker import tracker_of
from .._tensors import encoded_products
from .._tensors.encoded import EncodedWeight, Fetched
from .._tensors.float_products import LEAST_MATRIX_BYTES, are_vectors, gains, multiply_vectors
from .._torch import interop
from . import grouped_products

_WIDENED_ROWS = 128  # At a time, so that they stay in the processor's cache.


class Stack:
    """One matrix of each expert, in floats."""

    def __init__(self, parameter: nn.Parameter, is_transposed: bool) -> None:
        weight = tracker_of(parameter).weight
        self.parameter = weakref.ref(parameter)
        self.experts, self.dtype = len(weight.like), weight.like.dtype
        matrix = weight.like[0].contiguous()
        outputs, inputs = (matrix.T if is_transposed else matrix).shape
        self.form = MatrixForm(interop.DTYPES[self.dtype], outputs, inputs)
        self._layout = interop.layout_of(matrix, weight.device)
        self._is_transposed = is_transposed
        self._stock_product: Callable[..., torch.Tensor]
        self._stock_product = torch.matmul if is_transposed else functional.linear
        self._is_large_on_a_cpu = (
            weight.device.type == "cpu"
            and self.dtype.itemsize == 2
            and matrix.nbytes >= LEAST_MATRIX_BYTES
            and weight.like.is_contiguous()
        )
        self._is_slow = self._is_large_on_a_cpu and gains(matrix)
        # For each expert. With more, `products` is as fast as the engine's loop, or faster.
        self.most_rows_on_host = 0 if is_transposed else 16 if self._is_slow else 2

    def _weight(self) -> Any:
        parameter: Any = self.parameter()
        return tracker_of(parameter).weight

    def is_routed_if_resident(self) -> bool:
        """In 16 bits another order of sums can change a token, so where it lives must not decide.

        On a GPU, some layers can be resident while the others are read as needed.
        """
        weight = self._weight()
        return self._is_large_on_a_cpu or (
            weight.device.type == "cuda"
            and weight.like.is_contiguous()
            and weight.tiling.handle.reads_any_records()
        )

    def is_resident(self) -> bool:
        tiling = self._weight().tiling
        return not tiling.is_tiled and bool(tiling.handle.is_resident(tiling.first))

    def if_resident(self) -> Memory | None:
        """All of it, if it is not the stock code's to multiply and that takes no more room."""
        if not (self.is_routed_if_resident() and self.is_resident()):
            return None
        tiling = self._weight().tiling
        memory: Memory = tiling.handle.fetch_weight(tiling.first, Access.READ, tiling.stream, False)
        return memory

    def products(
        self, inputs: torch.Tensor, counts: list[int], experts: list[int], matrices: list[Memory]
    ) -> torch.Tensor:
        """Of each expert's count of rows with its matrix. It fetches any that are not given."""
        parameter: Any = self.parameter()
        tensors = [interop.as_tensor(memory, self._layout) for memory in matrices]
        tensors = tensors or [parameter[expert] for expert in experts]
        return torch.cat(list(map(self._product, inputs.split(counts), tensors)))

    def _product(self, rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        is_slow = self._is_slow and type(matrix) is torch.Tensor
        if not (is_slow and are_vectors(rows, self.form.columns)):
            return self._stock_product(rows, matrix)
        if self._is_transposed:
            return _widened_product(rows, matrix)
        return multiply_vectors(self._weight().tiling.handle, rows, matrix)


def _widened_product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`rows @ matrix`. Without 16-bit instructions, PyTorch's own takes ten times as long."""
    total = rows.new_zeros((len(rows), matrix.shape[1]), dtype=torch.float32)
    pieces = rows.float().split(_WIDENED_ROWS, 1), matrix.split(_WIDENED_ROWS)
    for left, right in zip(*pieces, strict=True):
        total.addmm_(left, right.float())
    return total.to(rows.dtype)


class EncodedStack(Stack):
    """Its stored rows are outputs, whichever way round the parameter has them."""

    def __init__(self, parameter: nn.Parameter, is_transposed: bool) -> None:
        super().__init__(parameter, is_transposed)
        self.form = self._weight().form
        self.most_rows_on_host = encoded_products.MOST_FUSED_VECTORS

    def if_resident(self) -> Memory | None:
        weight: EncodedWeight = self._weight()
        is_resident = weight.lent or weight.tiling.handle.is_resident(weight.tiling.first)
        return weight.memory_of(weight.tiling.tiles[0]) if is_resident else None

    def products(
        self, inputs: torch.Tensor, counts: list[int], experts: list[int], matrices: list[Memory]
    ) -> torch.Tensor:
        weight = self._weight()
        fetched = [Fetched(self.form, memory.address(), memory) for memory in matrices]
        fetched = fetched or list(map(weight.fetch(weight.tiling.tiles[0]).matrix, experts))
        if grouped_products.suit(weight, inputs):
            return grouped_products.multiply(weight, fetched, inputs, counts)
        pairs = zip(fetched, inputs.split(counts), strict=True)
        return torch.cat([encoded_products.multiply(weight, *pair) for pair in pairs])


def stack_of(parameter: nn.Parameter, is_transposed: bool) -> Stack:
    kind = EncodedStack if tracker_of(parameter).weight.is_encoded else Stack
    return kind(parameter, is_transposed)
