"""Products on the CPU by the engine's kernel, and telling when one can stand for PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._native import MatrixForm
from .._pool import Handle
from .._torch import private
from .._torch.interop import DTYPES
from .._torch.override import ends_in_its_class
from .._torch.patches import is_stock

PLAIN_LINEARS: set[type] = {nn.Linear}  # And any subclass of ours that computes as it does.
# The kernel keeps an fp32 copy of them, which should stay in the processor's cache.
_VECTORS_AT_ONCE = 64


def are_vectors(inputs: torch.Tensor, columns: int) -> bool:
    return (
        type(inputs) is torch.Tensor
        and inputs.is_cpu
        and inputs.layout == torch.strided
        and not inputs.is_nested
        and inputs.dtype in DTYPES
        and inputs.shape[-1:] == (columns,)
        and inputs.numel() > 0
        and not (private.takes_derivatives() or torch.is_autocast_enabled("cpu"))
        and not private.transforms_functions()
        and private.operators_are_stock()
    )


def multiply_vectors(handle: Handle, vectors: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`linear`, for what `are_vectors` accepts and a contiguous matrix of any dtype."""
    rows, columns = matrix.shape
    vectors = vectors.contiguous()
    outputs = vectors.new_empty((*vectors.shape[:-1], rows))
    form, count = MatrixForm(DTYPES[matrix.dtype], rows, columns), vectors.numel() // columns
    for first in range(0, count, _VECTORS_AT_ONCE):
        handle.multiply_vectors(
            form,
            matrix.data_ptr(),
            min(_VECTORS_AT_ONCE, count - first),
            vectors.data_ptr() + first * columns * vectors.itemsize,
            outputs.data_ptr() + first * rows * outputs.itemsize,
            DTYPES[vectors.dtype],
            0,
        )
    return outputs


def runs_stock_linear(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether `forward` ends in `nn.Linear`'s own, which a product of ours may then replace."""
    return (
        type(module) in PLAIN_LINEARS
        and is_stock(nn.Linear, "forward")
        and ends_in_its_class(forward, module, "forward")
    )
