"""LoRA adapters, through PEFT. Callers check that it is installed."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._model_files.checkpoint import first_line
from .._native import Error, FormatError

CONFIG_NAME = "adapter_config.json"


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


def base_of(source: str) -> str | None:
    """The model that an adapter's folder was trained on, or None if it is no such folder."""
    path = Path(source, CONFIG_NAME)
    if not os.path.isfile(path):
        return None
    try:
        base = json.loads(path.read_text(encoding="utf-8-sig"))["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        base = None
    if not base or not isinstance(base, str):
        raise FormatError(f"{path} is damaged, or does not give base_model_name_or_path")
    return base


def load_adapter(model: Any, folder: str) -> Any:
    """The adapter stays beside the weights, so those are still read from their own files."""
    import peft

    # Finding none, PEFT would take the folder's name for one on the hub.
    if not any(Path(folder, f"adapter_model.{kind}").is_file() for kind in ("safetensors", "bin")):
        raise FormatError(f"{folder} has no adapter_model.safetensors")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(missing|unexpected) adapter keys")
            adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        # That call carries on with part of an adapter, and only this one tells.
        result = adapted.load_adapter(folder, "default", torch_device="cpu")
    except Error:
        raise
    except Exception as error:  # PEFT, safetensors and PyTorch each have their own.
        cause = " ".join(str(error).split())[:300]
        raise FormatError(f"cannot load the adapter {folder}: {cause}") from error
    for name in [*result.missing_keys, *result.unexpected_keys]:
        raise FormatError(f"the adapter {folder} does not fit its base model: only one has {name}")
    return adapted
