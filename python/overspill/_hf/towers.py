"""Finding the parts of a multimodal model that text never reaches."""

from typing import Any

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


def freeze_towers(model: Any) -> None:
    for tower in towers(model).values():
        tower.requires_grad_(False)
