"""The matrices of a layer's experts, and PyTorch's products with them."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .._native import MatrixForm, Memory
from .._runtime.tracker import tracker_of
from .._tensors import encoded_products
from .._tensors.encoded import EncodedWeight, Fetched
from .._torch import interop
from . import grouped_products


class Stack:
    """One matrix of each expert, in floats."""

    def __init__(self, parameter: nn.Parameter, is_transposed: bool) -> None:
        weight = tracker_of(parameter).weight
        self.parameter = weakref.ref(parameter)
        self.experts, self.dtype = len(weight.like), weight.like.dtype
        matrix = weight.like[0].contiguous()
        outputs, inputs = (matrix.T if is_transposed else matrix).shape
        self.form = MatrixForm(interop.DTYPES[self.dtype], outputs, inputs)
        # For each expert. With more, PyTorch's products are faster than the engine's.
        self.most_rows_on_host = 0 if is_transposed else 2
        self._layout = interop.layout_of(matrix, weight.device)
        self._product: Any = torch.matmul if is_transposed else functional.linear

    def if_resident(self) -> Memory | None:
        """All of it, if it is encoded and that takes no more room."""
        return None

    def products(
        self, inputs: torch.Tensor, counts: list[int], experts: list[int], matrices: list[Memory]
    ) -> torch.Tensor:
        """Of each expert's count of rows with its matrix. It fetches any that are not given."""
        parameter: Any = self.parameter()
        tensors = [interop.as_tensor(memory, self._layout) for memory in matrices]
        tensors = tensors or [parameter[expert] for expert in experts]
        return torch.cat(list(map(self._product, inputs.split(counts), tensors)))


class EncodedStack(Stack):
    """Its stored rows are outputs, whichever way round the parameter has them."""

    def __init__(self, parameter: nn.Parameter, is_transposed: bool) -> None:
        super().__init__(parameter, is_transposed)
        self.form = self._weight().form
        self.most_rows_on_host = encoded_products.MOST_FUSED_VECTORS

    def _weight(self) -> EncodedWeight:
        parameter: Any = self.parameter()
        weight: Any = tracker_of(parameter).weight
        return weight  # type: ignore[no-any-return]

    def if_resident(self) -> Memory | None:
        weight = self._weight()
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
