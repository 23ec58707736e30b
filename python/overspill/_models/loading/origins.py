"""Turning a model's deferred tensors into what the engine reads."""

import torch
from torch import nn

from ..._files.encoded import mark
from ..._files.origin import Origin, Range
from ..._runtime.structure import offloadable_parameters
from ..._torch import interop, private
from .deferred import DeferredTensor


def take_origins(model: nn.Module) -> dict[str, Origin]:
    """Replaces each deferred tensor: weights with empty shells, and the rest with their values."""
    deferred: dict[int, DeferredTensor] = {}
    replacements: dict[torch.Tensor, torch.Tensor] = {}

    def replace(tensor: DeferredTensor, is_parameter: bool) -> torch.Tensor:
        if not is_parameter:
            return tensor.evaluate()
        if tensor.dtype not in interop.DTYPES or tensor.numel() == 0:
            return nn.Parameter(tensor.evaluate(), tensor.requires_grad)
        shell = nn.Parameter(
            torch.empty((), dtype=tensor.dtype).expand(tensor.shape), tensor.requires_grad
        )
        vars(shell)["_is_hf_initialized"] = True
        deferred[id(shell)] = tensor
        return shell

    for module in model.modules():
        for table in (private.own_parameters(module), private.own_buffers(module)):
            for name, tensor in table.items():
                if isinstance(tensor, DeferredTensor):
                    if tensor not in replacements:
                        replacements[tensor] = replace(
                            tensor, table is private.own_parameters(module)
                        )
                    table[name] = replacements[tensor]

    origins = {}
    for name, parameter in offloadable_parameters(model).items():
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        tensor = deferred.get(id(parameter))
        if tensor is None:
            origins[name] = Origin(like, [], parameter.detach)
        else:
            mark(parameter, encoded := tensor.encoded())
            origins[name] = Origin(like, _file_ranges(tensor), tensor.evaluate, encoded)
    return origins


def _file_ranges(tensor: DeferredTensor) -> list[Range]:
    """Its ranges, if the engine can read them."""
    ranges = tensor.ranges() or []
    return ranges if all(part.dtype in interop.DTYPES for part in ranges) else []
