"""Training a few tokens' rows of the embeddings and the head, beside a LoRA adapter.

A base model may never have seen the token that ends an answer. Its row in the head is then like
other spare rows, and no change to the layers before the head can make it the likeliest.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..._torch.override import override

_DIRECTIONS = 64  # Random ones. They keep the distances between rows to within about a fifth.
_NEAR = 1 / 3  # Of a typical row's distance from the mean. Trained rows lie much further apart.


@torch.no_grad()
def untrained_tokens(model: Any, among: Collection[int]) -> list[int]:
    """Those whose row in the head is nearly another row, the mean of all, or zero."""
    head = model.get_output_embeddings()
    # PEFT's wrapper for rows is looked through. Its others train the whole head.
    table = head.token_adapter.base_layer if hasattr(head, "token_adapter") else head
    if not among or not isinstance(table, nn.Linear):
        return []
    # Calling the head, unlike reading its weight, stays within the budgets.
    inputs = torch.randn(
        _DIRECTIONS + 1, table.in_features, generator=torch.Generator().manual_seed(0)
    )
    inputs[0] = 0
    outputs = head(inputs.to(model.device, model.dtype)).float().cpu()
    rows = (outputs[1:] - outputs[0]).T
    mean = rows.mean(0)
    near = _NEAR * (rows - mean).norm(dim=1).median()
    landmarks = torch.cat([rows, torch.stack([mean, torch.zeros_like(mean)])])
    # A row is always near itself.
    return [t for t in sorted(among) if ((landmarks - rows[t]).norm(dim=1) <= near).sum() > 1]


def tables_to_train(
    model: Any, tokens: Sequence[int], adapted: Sequence[str]
) -> dict[str, list[int]] | None:
    """PEFT's `trainable_token_indices`. A table that is among the `adapted` layers needs none."""
    if not tokens:
        return None
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    # PEFT replaces the table's own lookup, and knows of no variant but a scaled one.
    is_plain = type(embeddings).forward is nn.Embedding.forward or (
        isinstance(embeddings, nn.Embedding) and hasattr(embeddings, "embed_scale")
    )
    names = [n for n, m in model.named_modules() if m is head or (m is embeddings and is_plain)]
    free = [n for n in names if not any(f".{n}".endswith(f".{target}") for target in adapted)]
    if free != names and head.weight is embeddings.weight:
        return None
    return {name: list(tokens) for name in free} or None


def trained_rows(adapted: Any) -> dict[str, tuple[list[int], torch.Tensor]]:
    """For each table in PEFT's model that has some: the tokens, and their rows."""
    (own,) = adapted.active_adapters
    return {
        name: (list(layer.token_indices[own]), layer.trainable_tokens_delta[own])
        for name, module in adapted.get_base_model().named_modules()
        if (layer := dict(module.named_children()).get("token_adapter")) is not None
    }


def compute_by_rows(adapted: Any) -> Any:
    """Returns PEFT's model, which no longer copies a whole table each time to change a few rows."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for layer in adapted.modules():
        if isinstance(layer, TrainableTokensLayer):
            override(layer, "forward", functools.partial(_forward, weakref.ref(layer)))
    return adapted


def _forward(
    reference: Callable[[], Any], stock: Callable[..., Any], inputs: torch.Tensor, /
) -> Any:
    layer = reference()
    if layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        return stock(inputs)
    (name,), table = layer.active_adapters, layer.base_layer
    result = table(inputs)
    rows = layer.trainable_tokens_delta[name]
    tokens = torch.tensor(layer.token_indices[name], device=result.device)
    if isinstance(table, nn.Embedding):
        matches = inputs.unsqueeze(-1) == tokens
        own = functional.embedding(matches.byte().argmax(-1), rows).to(result.dtype)
        scale = torch.as_tensor(getattr(table, "embed_scale", 1)).to(result)
        return torch.where(matches.any(-1, keepdim=True), own * scale, result)
    bias = None if table.bias is None else table.bias[tokens]
    own = functional.linear(inputs, rows.to(inputs.dtype), bias)
    return result.index_copy(-1, tokens, own.to(result.dtype))
