"""Adding a new LoRA adapter, through PEFT. Callers check that it is installed."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from .._model_files.checkpoint import first_line
from .._native import Error


def add_lora(model: Any, rank: int, alpha: float, targets: Sequence[str]) -> Any:
    """Without `targets`, adapts every linear layer but the head."""
    import peft

    names = [f".{name}" for name, _ in model.named_modules()]
    for target in targets:
        # PEFT passes over a misspelt one if any other matches.
        if not any(name.endswith(f".{target}") for name in names):
            raise Error(f"the model has no layer named {target}. {_choices(model)}")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,  # type: ignore[arg-type]
        target_modules=list(targets) or "all-linear",
    )
    # The adapter names its base, and must find it from any working directory.
    if os.path.isdir(model.name_or_path):
        model.name_or_path = os.path.abspath(model.name_or_path)
    choices = _choices(model)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            return peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise Error(
            f"PEFT cannot adapt these layers: {first_line(error).rstrip('(. ')}. {choices}"
        ) from error


def _choices(model: Any) -> str:
    kinds = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if type(module).__name__.endswith(("Linear", "Conv1D"))
    }
    return f"Give --lora-targets some of: {', '.join(sorted(kinds))}."


def adapts_a_tied_weight(adapted: Any) -> bool:
    """Merging into such a weight would also change the other layer that uses it."""
    users: dict[int, list[str]] = {}
    for name, parameter in adapted.named_parameters(remove_duplicate=False):
        users.setdefault(id(parameter), []).append(name)
    return any(
        sum(name.endswith("base_layer.weight") for name in names) > 0 and len(names) > 1
        for names in users.values()
    )
