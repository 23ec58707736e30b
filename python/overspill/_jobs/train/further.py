"""Training an adapter further, when it is given as MODEL."""

import dataclasses
import math
from typing import Any

from ..._base.errors import first_line
from ..._base.extras import require
from ..._models.adapters.applying import Adapter, find_adapter
from ..._native import Error, FormatError
from .settings import TrainSettings


def following_adapter(settings: TrainSettings) -> TrainSettings:
    """Its shape is settled, so the LoRA flags may only repeat it."""
    if (adapter := find_adapter(settings.model)) is None:
        return settings
    config = lora_config(adapter)
    layers = config.target_modules or ()
    for flag, asked, own in (
        ("--lora", settings.lora, config.r),
        ("--lora-alpha", settings.lora_alpha, config.lora_alpha),
        ("--lora-targets", ",".join(sorted(settings.adapted_layers)), _listed(layers)),
    ):
        if asked and asked != own:
            raise Error(
                f"{flag} is {asked}, but the adapter {settings.model} has {own}. Leave out the "
                "flag to train it further, or use overspill merge and give the result as MODEL."
            )
    return dataclasses.replace(settings, lora=config.r, lora_alpha=None, lora_targets=None)


def lora_config(adapter: Adapter) -> Any:
    peft = require("peft", "lora", f"the adapter {adapter.source}")
    try:
        config = peft.PeftConfig.from_pretrained(str(adapter.config_path.parent))
    except Exception as error:  # Each bad setting has its own.
        raise FormatError(f"{adapter.config_path} is damaged: {first_line(error)}") from error
    if type(config) is not peft.LoraConfig:
        raise Error(
            f"{adapter.source} is not a LoRA adapter, which is the kind that this command trains. "
            "Use PEFT and overspill.load from Python."
        )
    alpha = config.lora_alpha
    for name, is_sound in {
        "r": isinstance(config.r, int) and config.r > 0,
        "lora_alpha": isinstance(alpha, int | float) and math.isfinite(alpha),
        "target_modules": _are_names(config.target_modules or ""),
    }.items():
        if not is_sound:
            raise FormatError(
                f"{adapter.config_path} is damaged: {name} is {getattr(config, name)!r:.60}"
            )
    return config


def _are_names(layers: Any) -> bool:
    return isinstance(layers, str | set) and all(isinstance(name, str) for name in layers)


def _listed(layers: Any) -> str:
    return layers if isinstance(layers, str) else ",".join(sorted(layers))
