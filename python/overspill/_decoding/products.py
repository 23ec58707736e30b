"""A few tokens' products on the CPU, by the engine's kernel.

On some processors PyTorch multiplies an fp32 matrix by one vector on a single core, at half of
memory's rate. The sums here have another order, so this is for models whose results already
differ by rounding.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._native import Access, MatrixForm
from .._pool import Handle
from .._runtime.tracker import find_held
from .._torch import private
from .._torch.interop import DTYPES
from .._torch.override import ends_in_its_class, override
from .._torch.patches import is_stock

PLAIN_LINEARS: set[type] = {nn.Linear}  # And any subclass of ours that computes as it does.


def are_few_vectors(inputs: torch.Tensor, columns: int, most: int) -> bool:
    return (
        type(inputs) is torch.Tensor
        and inputs.is_cpu
        and inputs.layout == torch.strided
        and inputs.dtype in DTYPES
        and inputs.shape[-1:] == (columns,)
        and 0 < inputs.numel() <= most * columns
        and not (private.takes_derivatives() or torch.is_autocast_enabled("cpu"))
        and private.operators_are_stock()
    )


def multiply_vectors(handle: Handle, vectors: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`linear`, for what `are_few_vectors` accepts and a contiguous matrix of any dtype."""
    rows, columns = matrix.shape
    vectors = vectors.contiguous()
    outputs = vectors.new_empty((*vectors.shape[:-1], rows))
    handle.multiply_vectors(
        MatrixForm(DTYPES[matrix.dtype], rows, columns),
        matrix.data_ptr(),
        vectors.numel() // columns,
        vectors.data_ptr(),
        outputs.data_ptr(),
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
        tracker = None if weight is None else find_held(weight)
        if tracker is None or tracker.weight.tiling.is_tiled:
            return forward(input)
        like = tracker.weight.like
        if not (
            like.dim() == 2
            and like.is_contiguous()
            and are_few_vectors(input, like.shape[1], most=1)
            and input.dtype == like.dtype
            and tracker.runtime.device.type == "cpu"
            and runs_stock_linear(module, forward)
        ):
            return forward(input)
        if not tracker.visits:
            tracker.runtime.settle()
            weight = tracker.weight.lease(Access.READ)
        outputs = multiply_vectors(tracker.runtime.handle, input, weight)
        del weight  # There may be no room to lease the bias beside it.
        bias = module.bias
        return outputs if bias is None else outputs.add_(bias)
