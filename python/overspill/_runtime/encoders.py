"""PyTorch's attention modules, whose fused paths give other values for masks and padding.

They take those paths only if no weight has a `__torch_function__`, as a guarded one does.
"""

import sys
from typing import Any

import torch
from torch import nn

from .._torch import private
from .guard import stand_in_for
from .parameter import GuardedParameter

_KINDS = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention
_STOCK_CODE = frozenset(kind.forward.__code__ for kind in _KINDS)


def keep_encoders_path(model: nn.Module) -> None:
    for module in model.modules():
        for part in module.modules() if isinstance(module, _KINDS[1:]) else ():
            private.set_own_parameters(part, _Parameters(private.own_parameters(part)))


class _Parameters(dict[str, Any]):
    """A module's table of parameters, in which the stock code alone finds stored tensors."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if torch.compiler.is_compiling() or type(value) is not GuardedParameter:
            return value
        reader = sys._getframe(1).f_back  # Past the module's `__getattr__`.
        return stand_in_for(value) if reader and reader.f_code in _STOCK_CODE else value

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())
