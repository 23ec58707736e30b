"""Finding the PEFT adapter that `from_pretrained` would apply, and the model under it."""

import json
import os
from typing import Any, NamedTuple

from transformers.utils import find_adapter_config_file

from ..._native import FormatError
from .errors import explaining_failure
from .hub import EVEN_OFFLINE, commit_of, read_files
from .location import prepare_location

PACKING_NAME = "base_quantization.json"


class AdapterBase(NamedTuple):
    base: str  # The adapter's own folder, if that also holds a model.
    revision: str | None  # The adapter's commit, if it is on the hub.
    task: str | None


def find_adapter_base(source: str, **hub: Any) -> AdapterBase | None:
    prepare_location(source, hub.get("subfolder"))
    with explaining_failure(source):
        path = find_adapter_config_file(source, **hub)
    if path is None:
        return None
    is_beside = os.path.exists(os.path.join(source, "config.json"))
    fields, base = read_adapter_config(path, source if is_beside else None)
    task = fields.get("task_type")
    return AdapterBase(base, commit_of(source, path), task if isinstance(task, str) else None)


def base_packing(source: str, is_base_quantized: bool, **hub: Any) -> dict[str, Any] | None:
    """The quantization_config that an adapter's base was packed with as it trained, if it says.

    It does not apply to a base whose own files are quantized.
    """
    files = {} if is_base_quantized else read_files(source, [PACKING_NAME], **EVEN_OFFLINE, **hub)
    if (text := files.get(PACKING_NAME)) is None:
        return None
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise FormatError(
            f"{PACKING_NAME} of {source} is damaged: it is not a JSON object"
        ) from None


def read_adapter_config(path: str, base: str | None = None) -> tuple[dict[str, Any], str]:
    """Its fields, and the base model: `base`, or else the one that it names."""
    try:
        with open(path, "rb") as file:
            fields = dict(json.load(file))
    except (OSError, ValueError, TypeError, RecursionError):
        raise FormatError(f"{path} is damaged: it is not a JSON object") from None
    base = base or fields.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise FormatError(f"{path} does not give base_model_name_or_path")
    return fields, base
