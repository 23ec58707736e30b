"""One token's products on the CPU, by the engine's kernel.

On some processors PyTorch multiplies an fp32 matrix by one vector on a single core, at half of
memory's rate. The sums here have another order, so this is for models whose results already
differ by rounding.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _torch_private as private
from .._interop import DTYPES
from .._native import Access, Engine
from .._override import override
from .._runtime import find_record


def is_one_vector(inputs: torch.Tensor, columns: int) -> bool:
    return (
        type(inputs) is torch.Tensor
        and inputs.is_cpu
        and inputs.layout == torch.strided
        and inputs.dtype in DTYPES
        and inputs.shape[-1:] == (columns,)
        and inputs.numel() == columns
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )


def multiply_vector(engine: Engine, vector: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`linear`, for what `is_one_vector` accepts and a contiguous matrix of any dtype."""
    rows, columns = matrix.shape
    vector = vector.contiguous()
    outputs = vector.new_empty((*vector.shape[:-1], rows))
    engine.multiply_vector(
        DTYPES[matrix.dtype],
        matrix.data_ptr(),
        rows,
        columns,
        DTYPES[vector.dtype],
        vector.data_ptr(),
        outputs.data_ptr(),
    )
    return outputs


def take_over_products(model: nn.Module) -> None:
    """Only in fp32: in 16 bits, other rounding would often change a token."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.dtype == torch.float32:
            override(module, "forward", _Linear(module))


class _Linear:
    def __init__(self, module: nn.Linear) -> None:
        self._module = weakref.ref(module)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        module: Any = self._module()
        weight: Any = private.own_parameters(module).get("weight")
        record = None if weight is None else find_record(weight)
        if record is None or record.weight.place.is_tiled or type(module) is not nn.Linear:
            return forward(input)
        like = record.weight.like
        if not (
            like.dim() == 2
            and like.is_contiguous()
            and is_one_vector(input, like.shape[1])
            and input.dtype == like.dtype
            and record.runtime.device.type == "cpu"
        ):
            return forward(input)
        if record.open_blocks == 0:
            record.runtime.settle()
            weight = record.weight.lease(Access.READ)
        outputs = multiply_vector(record.runtime.engine, input, weight)
        del weight  # There may be no room to lease the bias beside it.
        bias = module.bias
        return outputs if bias is None else outputs.add_(bias)
