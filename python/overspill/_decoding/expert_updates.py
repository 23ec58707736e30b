"""A layer of experts with low-rank updates, which are applied to its rows and never formed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from .._native import MOST_SPLIT_PAIRS
from .._torch import opaque, private
from .expert_gate import gated
from .expert_groups import ALIGNMENT, Groups, multiply, multiply_by_stack

# Narrow rows in the order of their groups, and each expert's matrix that widens them.
_Term = tuple[torch.Tensor, torch.Tensor]


class Update(NamedTuple):
    """Each expert adds `scale * row @ first @ second` to a row's product with one of its stacks."""

    stage: int  # 0 for the stack before the gate, and 1 for the other.
    scale: float
    first: torch.Tensor  # By expert, input and rank.
    second: torch.Tensor  # By expert, rank and output.


def add_updates(
    outputs: torch.Tensor,
    inputs: torch.Tensor,
    choices: torch.Tensor,
    updates: Sequence[Update],
    stage: int,
) -> torch.Tensor:
    """In place. Each of `inputs` serves an equal run of `choices`, which may name no expert."""
    for update in (each for each in updates if each.stage == stage):
        count = len(update.first)
        experts, rows = choices.clamp(max=count - 1), inputs.to(update.first.dtype)
        if len(choices) <= MOST_SPLIT_PAIRS:
            rows = rows.unsqueeze(1).expand(-1, len(choices) // len(rows), -1).flatten(0, 1)
            inner = torch.bmm(rows.unsqueeze(1), update.first[experts]) * update.scale
            added = torch.bmm(inner, update.second[experts]).squeeze(1)
        else:
            groups = Groups(experts, count)
            terms = [_narrowed(update, groups.spread(rows), groups)]
            added = groups.collector(len(choices))(_widened(terms, groups))
        outputs.add_(added * (choices < count).unsqueeze(-1))
    return outputs


def _narrowed(update: Update, rows: torch.Tensor, groups: Groups) -> _Term:
    rank, first = update.first.shape[2], _aligned(update.first.mT).mT
    return multiply(rows, first, groups)[:, :rank] * update.scale, update.second


def _widened(terms: list[_Term], groups: Groups) -> torch.Tensor:
    """Their sum, in one product."""
    rows, matrices = (_aligned(torch.cat(parts, 1)) for parts in zip(*terms, strict=True))
    return multiply(rows, matrices, groups)


def _aligned(values: torch.Tensor) -> torch.Tensor:
    """Contiguous, and with the rank, which is its second axis, padded with zeros."""
    if spare := -values.shape[1] % ALIGNMENT:
        values = functional.pad(values, (0, 0) * (values.dim() - 2) + (0, spare))
    return values.contiguous()


def apply_by_groups(
    layer: Any,
    names: tuple[str, str],
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    updates: Sequence[Update] = (),
) -> torch.Tensor:
    """The layer's result from its whole stacks, with derivatives. They may be encoded."""
    if top_k_index.numel() == 0:
        return torch.zeros_like(hidden_states)
    stacks = [getattr(layer, name) for name in names]
    count, dtype = len(stacks[0]), stacks[0].dtype
    groups = Groups(top_k_index.reshape(-1).clamp(max=count - 1), count)
    # A router's weights in fp32 would widen every row.
    weights = groups.spread((top_k_weights * (top_k_index < count)).to(dtype).reshape(-1, 1))
    ones, collect = torch.ones_like(weights), groups.collector(len(hidden_states))

    def project(stage: int, rows: torch.Tensor, of_bias: torch.Tensor) -> torch.Tensor:
        rows = rows.to(dtype).contiguous()
        terms = [_narrowed(each, rows, groups) for each in updates if each.stage == stage]
        if layer.has_bias:  # As one more rank, it costs no pass over the outputs.
            terms.append((of_bias, getattr(layer, f"{names[stage]}_bias").unsqueeze(1).to(dtype)))
        # The large product saves least and comes last, so a checkpoint does not recompute it.
        added = _widened(terms, groups) if terms else None
        outputs = multiply_by_stack(rows, stacks[stage], layer.is_transposed, groups)
        return outputs if added is None else outputs.add_(added)

    rows = project(0, groups.spread(hidden_states), ones)
    if getattr(layer, "has_post_expert_norm", False):
        rows = project(1, gated(layer, rows, ones), ones)
        rows = private.apply_post_expert_norm(layer, rows, groups.experts) * weights
    else:  # Weighted here, the outputs need not be kept for the router's gradient.
        rows = project(1, gated(layer, rows, weights), weights)
    return collect(rows).to(hidden_states.dtype)


def call_opaquely(
    function: Callable[..., torch.Tensor],
    operands: Sequence[torch.Tensor],
    updates: Sequence[Update],
) -> torch.Tensor:
    """`function(*operands, updates=updates)`, as a break in a replay."""
    if not updates:
        return opaque.call(function, *operands, capturable=False)
    call = functools.partial(_with_updates, function, [each[:2] for each in updates])
    factors = [factor for each in updates for factor in each[2:]]
    return opaque.call(call, *factors, *operands, capturable=False)


def _with_updates(
    function: Callable[..., torch.Tensor], forms: list[tuple[int, float]], *tensors: torch.Tensor
) -> torch.Tensor:
    rest = iter(tensors)
    updates = [Update(*form, next(rest), next(rest)) for form in forms]
    return function(*rest, updates=updates)
