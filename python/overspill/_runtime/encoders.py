"""`nn.TransformerEncoder`, which gives other values for padding if its weights are not plain."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._torch import private
from .._torch.override import ends_in_its_class, override
from .parameter import GuardedParameter


def keep_encoders_path(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).forward is nn.TransformerEncoder.forward:
            override(module, "forward", functools.partial(_forward, weakref.ref(module)))


def _forward(
    reference: Callable[[], Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs the stock code, which looks at the first layer's weights to choose its path."""
    encoder = reference()
    if torch.compiler.is_compiling() or encoder.layers[0].training:
        return stock(*args, **kwargs)
    if not ends_in_its_class(stock, encoder, "forward"):
        return stock(*args, **kwargs)
    twin = copy.copy(encoder)
    private.give_own_children(twin, layers=_Layers(encoder.layers))
    return twin.forward(*args, **kwargs)


class _SeenAsPlain:
    """A module to look at, and not to run."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, GuardedParameter):
            return torch.empty(0, requires_grad=value.requires_grad)
        return _SeenAsPlain(value) if isinstance(value, nn.Module) else value


class _Layers:
    def __init__(self, layers: nn.ModuleList) -> None:
        self._layers = layers

    def __getitem__(self, index: int) -> _SeenAsPlain:
        return _SeenAsPlain(self._layers[index])

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return (functools.partial(_run_padded, layer) for layer in self._layers)


def _run_padded(layer: nn.Module, rows: torch.Tensor, **arguments: Any) -> Any:
    """A layer takes nested rows only if all of its weights are resident at once."""
    if not rows.is_nested:
        return layer(rows, **arguments)
    lengths, padded = [len(row) for row in rows.unbind()], rows.to_padded_tensor(0.0)
    is_padding = torch.arange(padded.shape[1]) >= torch.tensor(lengths).unsqueeze(1)
    output = layer(padded, **arguments | {"src_key_padding_mask": is_padding.to(padded.device)})
    return torch.nested.as_nested_tensor([r[:n] for r, n in zip(output, lengths, strict=True)])
