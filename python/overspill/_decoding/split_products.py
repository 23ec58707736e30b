"""The engine's products on a GPU, and the linear layers that use them in a split pass.

They have the same bits on the GPU and on the host. So the engine also takes the large matrices
that are on the GPU, and results do not depend on the budgets.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._files.encoded import stored_bytes
from .._native import LEAST_SPLIT_BYTES, MOST_SPLIT_TOKENS, Access, MatrixForm
from .._pool import Handle
from .._runtime.tracker import Tracker, find_held
from .._tensors.encoded import EncodedWeight
from .._tensors.encoded_products import product_kernel
from .._tensors.weight import Weight
from .._torch import opaque, private
from .._torch.interop import DTYPES
from .products import runs_stock_linear


def large_linear_layers(model: nn.Module) -> list[nn.Linear]:
    layers = (each for each in model.modules() if type(each) is nn.Linear)
    return [each for each in layers if stored_bytes(each.weight) >= LEAST_SPLIT_BYTES]


def takes_own_products() -> bool:
    """Whether nothing would notice that a product on the GPU was the engine's."""
    return private.operators_are_stock() and not (
        private.takes_derivatives() or torch.is_autocast_enabled("cuda")
    )


def split_product(
    handle: Handle,
    index: int,
    form: MatrixForm,
    inputs: torch.Tensor,
    choices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each row of `inputs` times a matrix, or times each of the experts that it chose.

    Both tensors are contiguous, and `handle.splits` accepts the product.
    """
    pairs = len(inputs) if choices is None else choices.numel()
    outputs = inputs.new_empty((pairs, form.rows))
    handle.split_product(
        index,
        form,
        DTYPES[inputs.dtype],
        pairs,
        pairs // len(inputs),
        inputs.data_ptr(),
        outputs.data_ptr(),
        0 if choices is None else choices.data_ptr(),
        private.current_stream(inputs.device),
    )
    return outputs


def _fetched_product(weight: Weight, form: MatrixForm, inputs: torch.Tensor) -> torch.Tensor:
    tiling = weight.tiling
    lease = tiling.handle.fetch_weight(tiling.first, Access.READ, tiling.stream, False)
    return product_kernel(weight, form, lease.address(), inputs)(inputs)


def resident_address(handle: Handle, index: int) -> int:
    """0 if it lives elsewhere. It needs no lease, since nothing moves during a split pass."""
    holding = handle.hold_resident([index], None, "")
    holding.end()
    return holding.addresses[0]


class SplitLinear:
    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        outputs = self._product(forward, input)
        return forward(input) if outputs is None else outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _product(self, forward: Callable[..., Any], input: torch.Tensor) -> torch.Tensor | None:
        module: Any = self._module()
        parameter = private.own_parameters(module).get("weight")
        tracker = None if parameter is None else find_held(parameter)
        if tracker is None or not _is_few_vectors_for(tracker, input):
            return None
        if not (takes_own_products() and runs_stock_linear(module, forward)):
            return None
        weight, handle = tracker.weight, tracker.runtime.handle
        rows, columns = weight.like.shape
        index, dtype = weight.tiling.first, DTYPES[input.dtype]
        form = (
            weight.form if isinstance(weight, EncodedWeight) else MatrixForm(dtype, rows, columns)
        )
        vectors = input.resolve_neg().reshape(-1, columns).contiguous()
        capturable = True
        product: Callable[[torch.Tensor], torch.Tensor]
        if handle.splits(index, form, len(vectors), dtype):
            product = functools.partial(split_product, handle, index, form)
        elif address := resident_address(handle, index):
            product = product_kernel(weight, form, address, vectors)
        else:
            product, capturable = functools.partial(_fetched_product, weight, form), False
        outputs = opaque.call(product, vectors, capturable=capturable).view(*input.shape[:-1], rows)
        bias = module.bias
        return outputs if bias is None else outputs + bias


def _is_few_vectors_for(tracker: Tracker, inputs: torch.Tensor) -> bool:
    weight = tracker.weight
    like = weight.like
    return (
        tracker.runtime.handle.is_splitting(weight.tiling.stream)
        and not weight.tiling.is_tiled
        and (weight.is_matrix if isinstance(weight, EncodedWeight) else like.is_contiguous())
        and like.dim() == 2
        and type(inputs) is torch.Tensor
        and inputs.layout == torch.strided
        and not inputs.is_nested
        and (inputs.device, inputs.dtype) == (weight.device, like.dtype)
        and inputs.shape[-1:] == like.shape[1:]
        and 0 < inputs.numel() <= MOST_SPLIT_TOKENS * like.shape[1]
    )
