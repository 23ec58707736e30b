"""Adding a PEFT adapter to its base's weights, a layer at a time."""

import collections
import warnings
from typing import Any

import torch
from torch import nn

from ..._native import Error


def shared_layers(adapted: Any) -> list[Any]:
    """PEFT's layers whose weight is also used by a layer that must not change with them."""
    uses = collections.Counter(p for _, p in adapted.named_parameters(remove_duplicate=False))
    layers = _layers(adapted)
    # Token rows that are tied as their tables are change both tables alike.
    followers = [layer for layer in layers if getattr(layer, "tied_adapter", None)]
    uses.subtract(getattr(*_home(layer)) for layer in followers)
    # A layer that the model holds under several names is still one layer.
    paths = collections.Counter(m for _, m in adapted.named_modules(remove_duplicate=False))
    return [layer for layer in layers if uses[getattr(*_home(layer))] > paths[layer]]


@torch.no_grad()
def merge(adapted: Any) -> Any:
    """Returns the base, and uses the adapter up. Each sum is made in fp32, and rounded once."""
    kind = adapted.active_peft_config.peft_type.value
    if adapted.active_peft_config.is_prompt_learning:
        raise Error(f"a {kind} adapter adds to the input, so it cannot be merged into weights")
    _untie(adapted)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All adapters are already merged|Already following")
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            for layer in _layers(adapted):
                (_write_rows if hasattr(layer, "token_indices") else _add_in_fp32)(layer)
            base = adapted.merge_and_unload()
    except (NotImplementedError, AttributeError) as error:
        raise Error(f"PEFT cannot merge this {kind} adapter: {error}") from error
    embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
    if getattr(head, "weight", None) is not getattr(embeddings, "weight", None):
        for config in (base.config, base.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False
    return base


def _layers(adapted: Any) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = (module for module in adapted.modules() if isinstance(module, BaseTunerLayer))
    return [layer for layer in layers if isinstance(getattr(*_home(layer), None), nn.Parameter)]


def _home(layer: Any) -> tuple[nn.Module, str]:
    """The module that holds the layer's weight, and the weight's name there."""
    return layer.get_base_layer(), getattr(layer, "parameter_name", "weight")


def _untie(adapted: Any) -> None:
    """Gives the head a weight of its own, if the adapter changes it apart from the embeddings."""
    if not (shared := shared_layers(adapted)):
        return
    tables = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if not set(shared) <= {module for table in tables for module in table.modules()}:
        raise Error(
            "the adapter changes layers that share one weight in the model, each in its own way, "
            "so it cannot be merged. Use it as an adapter."
        )
    head = next(m for m in tables[1].modules() if "weight" in dict(m.named_parameters()))
    head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)


def _add_in_fp32(layer: Any) -> None:
    """PEFT rounds some updates to the weight's dtype before it adds them."""
    module, name = _home(layer)
    weight = getattr(module, name)
    setattr(module, name, nn.Parameter(weight.detach().to(torch.float32, copy=True), False))
    try:
        layer.merge()
        merged = getattr(module, name).detach().to(weight.dtype)
        if not merged.isfinite().all() and weight.detach().isfinite().all():
            raise Error("the adapter makes weights that are not finite: it is damaged, or diverged")
        weight.data.copy_(merged)
    finally:
        setattr(module, name, weight)


def _write_rows(layer: Any) -> None:
    weight = layer.get_base_layer().weight
    for name in layer.active_adapters:
        tokens = torch.tensor(layer.token_indices[name], device=weight.device)
        rows = layer.trainable_tokens_delta[name].detach().to(weight.device, weight.dtype)
        weight.data.index_copy_(0, tokens, rows)
        layer.merged_adapters.append(name)
