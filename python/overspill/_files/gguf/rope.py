"""A GGUF file's rotary position embeddings, as transformers' `rope_parameters`."""

import math
from typing import Any

import torch

from ..._base.errors import storage_errors
from ..._native import FormatError
from .families import Family
from .header import Gguf
from .metadata import Metadata

DIVISORS = "rope_freqs.weight"  # A tensor, of what each frequency is divided by.
_KNOWN = """dimension_count freq_base scale_linear scaling.type scaling.factor scaling.finetuned
    scaling.original_context_length scaling.yarn_attn_factor scaling.yarn_beta_fast
    scaling.yarn_beta_slow scaling.yarn_truncate"""
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_CONTEXT = 8192


def rope_of(gguf: Gguf, family: Family, head_dim: int, context: int) -> dict[str, Any]:
    """All that the header tells. `divided` adds the rest."""
    own, rope = (Metadata(gguf, f"{family.architecture}.{part}") for part in ("", "rope."))
    for key in sorted(set(rope.names()) - {*_KNOWN.split(), *family.rope_keys}):
        raise rope.unsupported(key)
    # Granite uses this key to turn them off.
    if family.stem.startswith("Granite") and not rope.flag("scaling.finetuned", True):
        raise rope.unsupported("scaling.finetuned")
    settings = {"rope_theta": rope.positive("freq_base", 10000.0)}
    settings |= _extent(family, rope, head_dim) | _scaling(family, rope, context)
    if divides(gguf, family) and settings["rope_type"] != "default":
        raise FormatError(f"{gguf.name} has both {DIVISORS} and {settings['rope_type']} scaling")
    if family.stem == "Ministral3":
        if settings["rope_type"] != "yarn":
            raise own.wrong("attention.temperature_scale", "0 without YaRN")
        settings["llama_4_scaling_beta"] = own.number("attention.temperature_scale")
    if family.is_gemma:
        local = {"rope_type": "default", "rope_theta": rope.positive("freq_base_swa", 10000.0)}
        return {"full_attention": settings, "sliding_attention": local}
    return settings


def divides(gguf: Gguf, family: Family) -> bool:
    """Only Llama's kin can."""
    return family.interleaves_heads and DIVISORS in gguf.tensors


def _extent(family: Family, rope: Metadata, head_dim: int) -> dict[str, Any]:
    """How much of a head is rotated."""
    count = rope.whole("dimension_count", head_dim, most=head_dim)
    if not (family.is_qwen35 or family.stem == "Glm4Moe"):
        if count != head_dim:
            raise rope.wrong("dimension_count", f"the size of a head, {head_dim}")
        return {}
    if count % 2 or int(head_dim * (count / head_dim)) != count:  # As transformers rounds it.
        raise rope.unsupported("dimension_count")
    settings: dict[str, Any] = {"partial_rotary_factor": count / head_dim}
    if family.is_qwen35:
        *sections, unused = rope.each("dimension_sections", int, count=4)
        if unused or min(sections) < 0:
            raise rope.unsupported("dimension_sections")
        settings |= {"mrope_section": sections, "mrope_interleaved": True}
    return settings


def _scaling(family: Family, rope: Metadata, context: int) -> dict[str, Any]:
    kind = rope.text("scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise rope.unsupported("scaling.type", "none, linear, yarn")
    factor = rope.number("scaling.factor", None) or rope.number("scale_linear", None) or 1.0
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    scaled = {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return scaled
    # The key also takes a config's `attn_factor`, a multiplier below 1 that transformers ignores.
    if (attention_factor := rope.positive("scaling.yarn_attn_factor", None) or 0) >= 1:
        scaled["attention_factor"] = attention_factor
    if multiplier := rope.number("scaling.yarn_log_multiplier", None):
        # DeepSeek's files hold a tenth of it, and its two scales are the same.
        whole = round(10 * multiplier, 6) if family.is_deepseek else multiplier
        scaled |= {"mscale_all_dim": whole, "mscale": whole if family.is_deepseek else 1.0}
    return scaled | {
        "original_max_position_embeddings": rope.whole("scaling.original_context_length", context),
        "beta_fast": rope.positive("scaling.yarn_beta_fast", 32.0),
        "beta_slow": rope.positive("scaling.yarn_beta_slow", 1.0),
        "truncate": rope.flag("scaling.yarn_truncate", not family.is_gpt_oss),
    }


def divided(gguf: Gguf, theta: float, head_dim: int, context: int) -> dict[str, Any]:
    """Those of a file on a disk that has `DIVISORS`, as Llama 3's do."""
    divisors = _read_divisors(gguf, head_dim // 2)
    factor = float(divisors.max())
    cycles = _LLAMA3_CONTEXT / (2 * math.pi * theta ** (torch.arange(0, head_dim, 2) / head_dim))
    low, high = _LLAMA3.values()
    kept = ((cycles - low) / (high - low)).clamp(0, 1)
    if context > _LLAMA3_CONTEXT and torch.allclose(divisors, 1 / ((1 - kept) / factor + kept)):
        rope = {"rope_type": "llama3", "factor": factor} | _LLAMA3
        return rope | {"rope_theta": theta, "original_max_position_embeddings": _LLAMA3_CONTEXT}
    # With one list for all lengths and no scale for attention, LongRoPE does nothing but divide.
    return {
        "rope_type": "longrope",
        "rope_theta": theta,
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }


def _read_divisors(gguf: Gguf, count: int) -> torch.Tensor:
    tensor = gguf.tensors[DIVISORS]
    if (tensor.encoding, tensor.shape) == ("F32", (count,)):
        path, offset_bytes = tensor.plane
        values = torch.zeros(count, dtype=torch.float32)
        with storage_errors(f"cannot read {path}"), open(path, "rb") as file:
            file.seek(offset_bytes)
            file.readinto(values.numpy().data)
        if ((values > 0) & values.isfinite()).all():
            return values
    raise FormatError(f"{DIVISORS} in {gguf.name} must be {count} positive numbers in F32")
