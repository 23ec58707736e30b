"""A short way from a linear layer to the products with its encoded weight."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._files.encoded import encoded_of
from .._runtime.tracker import find_held
from .._tensors.encoded import EncodedWeight
from .._tensors.encoded_products import can_multiply, replayable_product
from .._torch import private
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
        outputs, bias = replayable_product(weight, input), module.bias
        return outputs if bias is None else outputs.add_(bias)
