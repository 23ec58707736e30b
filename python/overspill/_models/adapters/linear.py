"""LoRA on a bf16 linear layer, computed in bf16 as autocast would, and added in place.

PEFT widens each layer's inputs and outputs to fp32, which takes a GPU about as long as the layer.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..._torch import private
from ..._torch.interop import DTYPES
from ..._torch.override import arounds_of, override
from .watching import wraps_a_parameter


def compute_in_bf16(adapted: nn.Module) -> None:
    """For a model whose adapter nobody hooks, merges or switches from now on."""
    from peft.tuners.lora import Linear

    for layer in adapted.modules():
        if type(layer) is Linear and _is_plain(layer):
            override(layer, "forward", _AdaptedLinear(layer))
        elif wraps_a_parameter(layer) and _adapts_one_matrix(layer):
            override(layer, "forward", _AdaptedMatrix(layer))


def computes_in_bf16(layer: nn.Module) -> bool:
    return any(isinstance(each, _AdaptedLinear) for each in arounds_of(layer, "forward"))


def _is_plain(layer: Any) -> bool:
    names = list(layer.lora_A)
    return (
        len(names) == 1
        and names == layer.active_adapters
        and not layer.lora_variant
        and layer.lora_B[names[0]].bias is None
        and layer.get_base_layer().weight.dtype == torch.bfloat16
    )


def _adapts_one_matrix(wrapper: Any) -> bool:
    return (
        wrapper.base_layer is wrapper.get_base_layer()
        and wrapper.get_param().dim() == 2
        and wrapper.get_param().dtype in DTYPES
        and len(wrapper.lora_A) == 1
        and list(wrapper.lora_A) == wrapper.active_adapters
    )


class _AdaptedMatrix:
    """For a router. PEFT's own sum, without the parametrization that it would add and remove."""

    def __init__(self, wrapper: nn.Module) -> None:
        self._wrapper = weakref.ref(wrapper)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        wrapper: Any = self._wrapper()
        attributes, name = vars(wrapper.base_layer), wrapper.parameter_name
        adapted = wrapper.get_param() + wrapper.get_delta_weight(*wrapper.active_adapters)
        try:
            attributes[name] = adapted  # It is found before the parameter.
            return wrapper.base_layer(*args)
        finally:
            attributes.pop(name, None)


class _AdaptedLinear:
    def __init__(self, layer: nn.Module) -> None:
        self._layer = weakref.ref(layer)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        layer: Any = self._layer()
        (inputs,), (name,) = args, layer.active_adapters
        first, second = (m[name].weight.to(inputs.dtype) for m in (layer.lora_A, layer.lora_B))
        inner = functional.linear(layer.lora_dropout[name](inputs), first) * layer.scaling[name]
        # A checkpoint stops recomputing once all is saved, which spares its last layer's product.
        unmade = _UnmadeProduct.apply(inner, second)
        outputs = layer.base_layer(inputs)
        if private.is_view(outputs):
            outputs = outputs.clone(memory_format=torch.contiguous_format)
        return _AddProduct.apply(outputs, unmade, inner.detach(), second.detach())


class _UnmadeProduct(torch.autograd.Function):
    """Has the shape and the derivatives of `linear`, and no values."""

    @staticmethod
    def forward(context: Any, inner: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(inner, second)
        return inner.new_empty(()).expand(*inner.shape[:-1], len(second))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inner, second = context.saved_tensors
        rows = gradient.reshape(-1, len(second))
        return (rows @ second).view_as(inner), rows.mT @ inner.reshape(len(rows), -1)


class _AddProduct(torch.autograd.Function):
    """Adds the values that `unmade` stands for."""

    @staticmethod
    def forward(
        context: Any,
        outputs: torch.Tensor,
        unmade: torch.Tensor,
        inner: torch.Tensor,
        second: torch.Tensor,
    ) -> torch.Tensor:
        context.mark_dirty(outputs)
        outputs.view(-1, len(second)).addmm_(inner.reshape(-1, second.shape[1]), second.mT)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, gradient, None, None
