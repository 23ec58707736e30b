"""Which quantized safetensors are read, going by their config."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..._native import Error, FormatError
from .hub import EVEN_OFFLINE, find_file

_MODELOPT = "hf_quant_config.json"


def is_quantized(config: Any) -> bool:
    """Of a config that has passed `check_quantization`."""
    return bool(getattr(config, "quantization_config", None))


def compute_dtype(device_type: str) -> torch.dtype:
    """What a quantized model computes in, unless the caller says."""
    return torch.float32 if device_type == "cpu" else torch.bfloat16


def check_quantization(source: str, settings: Mapping[str, Any]) -> None:
    """`settings` is the content of a config.json. Only gpt-oss's MXFP4 passes."""
    if (quantization := _quantization_of(settings)) is None:
        return
    name = format_name(quantization)
    if (name, settings.get("model_type")) != ("mxfp4", "gpt_oss"):
        raise unsupported(source, name)


def check_not_modelopt(source: str, **hub: Any) -> None:
    """NVIDIA's ModelOpt may say what it did only in a file of its own."""
    if (path := find_file(source, _MODELOPT, **EVEN_OFFLINE, **hub)) is not None:
        fields = json.loads(Path(path).read_bytes())
        if algorithm := fields.get("quantization", fields).get("quant_algo"):
            raise unsupported(source, f"modelopt ({algorithm!s:.40})", f"its {_MODELOPT}")


def unsupported(source: str, name: str, sign: str = "its quantization_config") -> FormatError:
    return FormatError(
        f"{source} is quantized with {name}, by {sign}, and overspill does not "
        "read that. It reads GGUF, and gpt-oss in MXFP4. Use one of those, or the unquantized "
        "model."
    )


def no_random_weights(source: str) -> Error:
    return Error(
        f"{source} is quantized, and random weights would be floats of several times its size. To "
        "learn its needs without downloading it, use overspill plan with no --random-weights."
    )


def format_name(quantization: Any) -> str:
    """Such as "fp8", or "compressed-tensors (pack-quantized)"."""
    fields = quantization.to_dict() if hasattr(quantization, "to_dict") else quantization
    fields = fields if isinstance(fields, Mapping) else {}
    method = fields.get("quant_method")
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):  # Older ones name no method.
        method = "bitsandbytes"
    elif method is None and fields.keys() >= {"bits", "group_size"}:  # Nor does MLX.
        method = "MLX"
    name = f"{getattr(method, 'value', method) or 'an unnamed method'!s:.40}"
    detail = fields.get("format") or fields.get("quant_algo")
    return f"{name} ({detail!s:.40})" if detail else name


def _quantization_of(settings: Mapping[str, Any]) -> Any:
    nested = (value for value in settings.values() if isinstance(value, Mapping))
    found = (each.get("quantization_config") for each in (settings, *nested))
    return next(filter(None, found), None)
