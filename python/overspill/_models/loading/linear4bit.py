"""Letting a script find packed layers by bitsandbytes' class, as it chooses LoRA's targets."""

import importlib
from typing import Any

from torch import nn

from ..._decoding.products import PLAIN_LINEARS
from ..._files.encoded import encoded_of
from ..._torch.wrappers import watch_wrappers

_THEIRS: Any = importlib.import_module("bitsandbytes.nn").Linear4bit


class Linear4bit(_THEIRS):  # type: ignore[misc]
    """Its weight reads as floats, so it computes as any linear layer does."""

    forward = nn.Linear.forward

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy has the decoded weight, and needs no bitsandbytes."""
        return object.__new__, (nn.Linear,), self.__getstate__()


PLAIN_LINEARS.add(Linear4bit)


def show_as_linear4bit(model: nn.Module) -> None:
    watch_wrappers(_hide_from_peft)
    for parent in model.modules():
        for layer in () if _is_pefts(parent) else parent.children():
            encoded = encoded_of(layer.weight) if type(layer) is nn.Linear else None
            if encoded and encoded.is_quantized:
                layer.__class__ = Linear4bit


def _hide_from_peft(parent: nn.Module, child: nn.Module) -> None:
    """It would look for the codes and the scales in the weight."""
    if type(child) is Linear4bit and _is_pefts(parent):
        child.__class__ = nn.Linear  # type: ignore[assignment]


def _is_pefts(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)
