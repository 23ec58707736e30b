"""Telling a multimodal model's text layers from the parts that text never reaches."""

from typing import Any

import torch
from torch import nn


def towers(model: Any) -> dict[str, nn.Module]:
    """Those beside its text layers, such as an image encoder and its projector, by name."""
    if model.config.get_text_config() is model.config:
        return {}
    parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    text = [part for part in parts if part is not None]
    of_text = {parameter for part in text for parameter in part.parameters()}

    def search(module: nn.Module, name: str) -> dict[str, nn.Module]:
        if module in text:
            return {}
        if of_text.isdisjoint(module.parameters()):
            return {name: module} if any(p.dim() > 1 for p in module.parameters()) else {}
        return {
            found: tower
            for key, child in module.named_children()
            for found, tower in search(child, f"{name}.{key}".lstrip(".")).items()
        }

    return search(model, "")


def text_part(model: Any, kind: Any) -> Any:
    """A model of `kind`, the class for text alone, that shares the layers of the whole `model`."""
    with torch.device("meta"):
        part = kind(model.config.get_text_config())
    part.model = next(module for module in model.modules() if type(module) is type(part.model))
    part.set_output_embeddings(model.get_output_embeddings())
    return part


def take_back(model: Any, part: Any) -> None:
    """What has changed in a `text_part` outside the layers that the two share."""
    model.set_output_embeddings(part.get_output_embeddings())
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False


def freeze_towers(model: Any) -> None:
    for tower in towers(model).values():
        tower.requires_grad_(False)
