"""Turning on gradient checkpointing."""

from typing import Any


def recompute_activations(model: Any) -> None:
    """If the model can."""
    if model.supports_gradient_checkpointing:
        # transformers is renaming this method.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
