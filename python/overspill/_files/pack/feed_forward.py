"""Finding the feed-forward layers in which a ReLU leaves most neurons silent."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

# What transformers calls the first, up and down matrices, and the activation after the first.
_NAMINGS = (
    ("gate_proj", "up_proj", "down_proj", "act_fn"),
    ("wi_0", "wi_1", "wo", "act"),
    ("wi", None, "wo", "act"),
    ("fc1", None, "fc2", "activation_fn"),
)


class FeedForward(NamedTuple):
    """Module paths, for `down(relu(first(x)))` or, if gated, `down(relu(first(x)) * up(x))`."""

    name: str  # The parent of the other three. In OPT it is the whole decoder layer.
    first: str
    up: str | None
    down: str


def relu_layers(model: Any) -> list[FeedForward]:
    """Those that run for each new token, in order. The model may be on the meta device.

    This goes by structure. Packing confirms the arithmetic on real activations.
    """
    return [layer for layer, activation in _layers(model) if type(activation) is nn.ReLU]


def why_not_sparse(model: Any) -> str:
    """A sentence about a model that has no `relu_layers`."""
    kind = type(model).__name__
    if not model.can_generate():
        return f"{kind} does not generate text, so it has no layers to decode sparsely."
    names = {_name_of(activation) for _, activation in _layers(model)}
    if not names:
        config = model.config.get_text_config(decoder=True)
        keys = "hidden_act", "hidden_activation", "activation_function"
        names = {str(getattr(config, key)) for key in keys if getattr(config, key, None)}
    if others := sorted(name for name in names if "relu" not in name.lower()):
        return (
            f"The feed-forward layers of {kind} use {' and '.join(others)}, not ReLU, so every "
            "neuron counts for every token."
        )
    return (
        f"{kind} has no feed-forward layers with a plain ReLU that are laid out as those of OPT, "
        "T5 or Llama."
    )


def _layers(model: Any) -> Iterator[tuple[FeedForward, object]]:
    if not model.can_generate():
        return
    decoding = set(model.get_decoder().modules())
    for name, module in model.named_modules():
        if module not in decoding or "experts" in name.split("."):
            continue
        for first, up, down, activation in _NAMINGS:
            linears = [getattr(module, part, None) for part in (first, up, down) if part]
            if hasattr(module, activation) and all(isinstance(m, nn.Linear) for m in linears):
                layer = FeedForward(
                    name, f"{name}.{first}", up and f"{name}.{up}", f"{name}.{down}"
                )
                yield layer, getattr(module, activation)


def _name_of(activation: object) -> str:
    name: str = getattr(activation, "__name__", type(activation).__name__)
    return name.removesuffix("Activation")
