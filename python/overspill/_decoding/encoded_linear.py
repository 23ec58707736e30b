"""A short way from a linear layer to the products with its encoded weight."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._files.encoded import encoded_of
from .._native import Memory
from .._runtime.tracker import find_held
from .._tensors.encoded import EncodedWeight
from .._tensors.encoded_products import MOST_FUSED_VECTORS, can_multiply, multiply, multiply_whole
from .._torch import dispatch, opaque, private
from .._torch.interop import DTYPES
from .._torch.override import override
from .products import runs_stock_linear


def shorten_linear_layers(model: nn.Module) -> None:
    """For one token, the way through the parameter's guard takes longer than the product."""
    for module in model.modules():
        if type(module) is nn.Linear and encoded_of(module.weight):
            override(module, "forward", _EncodedLinear(module))


class _EncodedLinear:
    def __init__(self, module: nn.Linear) -> None:
        self._module = weakref.ref(module)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        module: Any = self._module()
        parameter = private.own_parameters(module).get("weight")
        tracker = None if parameter is None else find_held(parameter)
        weight = tracker and tracker.weight
        if not (
            isinstance(weight, EncodedWeight)
            and weight.is_matrix
            and not private.takes_derivatives()
            and private.operators_are_stock()
            and can_multiply(weight, input)
            and runs_stock_linear(module, forward)
        ):
            return forward(input)
        outputs, bias = _product(weight, input), module.bias
        return outputs if bias is None else outputs.add_(bias)


def _product(weight: EncodedWeight, inputs: torch.Tensor) -> torch.Tensor:
    tiling = weight.tiling
    if tiling.is_tiled or not (
        opaque.listening.listener and tiling.handle.is_resident(tiling.first)
    ):
        return opaque.call(functools.partial(multiply_whole, weight), inputs, capturable=False)
    fetched = weight.fetch(tiling.tiles[0])
    vectors = inputs.numel() // fetched.form.columns
    if 0 < vectors <= MOST_FUSED_VECTORS and not torch.is_autocast_enabled(weight.device.type):
        product = _for_these_shapes(weight, fetched.address, inputs, vectors)
        return opaque.call(product, inputs.resolve_neg().contiguous(), capturable=True)
    unleased = fetched._replace(owner=Memory.unowned(fetched.address))
    return opaque.call(functools.partial(multiply, weight, unleased), inputs, capturable=True)


def _for_these_shapes(
    weight: EncodedWeight, address: int, like: torch.Tensor, vectors: int
) -> Callable[[torch.Tensor], torch.Tensor]:
    """`multiply`, with all worked out beforehand that a replay cannot change."""
    form, device, kernel = weight.form, weight.device, weight.tiling.handle.multiply_vectors
    shape, dtype = (*like.shape[:-1], form.rows), DTYPES[like.dtype]

    def product(inputs: torch.Tensor) -> torch.Tensor:
        outputs = inputs.new_empty(shape)
        operands = dispatch.address(inputs), dispatch.address(outputs)
        kernel(form, address, vectors, *operands, dtype, private.current_stream(device))
        return outputs

    return product
