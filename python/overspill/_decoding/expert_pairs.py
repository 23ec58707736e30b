"""A few tokens' way through a layer of experts, on which Python never sees their choices.

A pair is one token and one expert that it chose.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._native import MOST_SPLIT_PAIRS, MOST_SPLIT_TOKENS, MatrixForm, Memory
from .._pool import Handle
from .._runtime.tracker import tracker_of
from .._torch import opaque, private
from .._torch.interop import DTYPES
from .expert_updates import Update, add_updates
from .split_products import split_product, takes_own_products
from .stacks import EncodedStack, Stack

# Of the inputs and each pair's expert. Any number past the last expert gives zeros.
PairProduct = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def pair_products(
    handle: Handle, stacks: Sequence[Stack], choices: torch.Tensor
) -> list[PairProduct] | None:
    """One for each stack, if the engine can take these choices without telling Python of them."""
    pairs = choices.numel()
    are_few = 0 < pairs <= MOST_SPLIT_PAIRS and len(choices) <= MOST_SPLIT_TOKENS
    if not (choices.is_cuda and are_few and takes_own_products()):
        return None
    is_splitting = handle.is_splitting(private.current_stream(choices.device))
    products: list[PairProduct] = []
    for stack in stacks:
        parameter: Any = stack.parameter()
        tiling = tracker_of(parameter).weight.tiling
        if is_splitting and handle.splits(tiling.first, stack.form, pairs, DTYPES[stack.dtype]):
            products.append(functools.partial(split_product, handle, tiling.first, stack.form))
        elif not (is_splitting or isinstance(stack, EncodedStack)):
            return None
        elif handle.is_resident(tiling.first) and (memory := stack.if_resident()):
            place = stack.form, memory.address(), stack.experts
            products.append(functools.partial(_resident_product, handle, *place))
        else:
            return None
    return products


def host_products(
    handle: Handle, stacks: Sequence[Stack], leases: list[Memory], choices: torch.Tensor
) -> list[PairProduct]:
    """For stacks that are resident on a CPU. They give the bits of the engine's loop."""
    pairs, dtype = choices.numel(), stacks[-1].dtype

    def product(stack: Stack, lease: Memory, vectors: int) -> opaque.Kernel:
        place = stack.form, lease.address(), stack.experts

        def arguments(outputs: int, inputs: int, experts: int) -> tuple[Any, ...]:
            return *place, experts, pairs, vectors, inputs, outputs, DTYPES[dtype]

        shape = pairs, stack.form.rows
        allocate = functools.partial(torch.empty, shape, dtype=dtype, device="cpu")
        return opaque.Kernel(allocate, handle.multiply_chosen, arguments)

    return list(map(product, stacks, leases, (len(choices), pairs)))


def _resident_product(
    handle: Handle,
    form: MatrixForm,
    stack: int,
    experts: int,
    inputs: torch.Tensor,
    choices: torch.Tensor,
) -> torch.Tensor:
    is_expert = choices.clamp(0, experts - 1) == choices
    addresses = (choices * form.bytes + stack) * is_expert
    outputs = inputs.new_zeros((len(choices), form.rows))
    handle.multiply_pairs(
        form,
        DTYPES[inputs.dtype],
        len(choices),
        len(choices) // len(inputs),
        inputs.data_ptr(),
        outputs.data_ptr(),
        addresses.data_ptr(),
        private.current_stream(inputs.device),
    )
    return outputs


def apply_by_pairs(
    layer: Any,
    names: tuple[str, str],
    products: Sequence[PairProduct],
    inputs: torch.Tensor,
    choices: torch.Tensor,
    updates: Sequence[Update] = (),
) -> torch.Tensor:
    """Each pair's output, before the router's weight."""
    experts = choices.to(torch.int64).reshape(-1).contiguous()

    def project(stage: int, values: torch.Tensor) -> torch.Tensor:
        values = values.to(inputs.dtype).contiguous()
        outputs = opaque.call(products[stage], values, experts, capturable=True)
        add_updates(outputs, values, experts, updates, stage)
        if not layer.has_bias:
            return outputs
        bias = getattr(layer, f"{names[stage]}_bias")
        is_expert = (experts < len(bias)).unsqueeze(-1)
        return outputs.add_(bias[experts.clamp(max=len(bias) - 1)] * is_expert)

    projected = project(0, inputs)
    gated = private.apply_activation(layer, projected)
    outputs = project(1, gated)
    if getattr(layer, "has_post_expert_norm", False):
        return private.apply_post_expert_norm(layer, outputs, experts)
    return outputs
