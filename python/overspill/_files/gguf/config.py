"""The transformers config of a GGUF file's model."""

from typing import Any

import torch
import transformers

from ..._native import FormatError
from ..encoded import FLOAT_ENCODINGS
from ..model.errors import explaining_failure
from .families import Family, family_of
from .header import Gguf
from .metadata import Metadata
from .repository import RemoteGguf
from .rope import DIVISORS, divided, rope_of
from .vocabulary import named_tokens

EMBEDDINGS = "token_embd.weight"
_MOST_LAYERS = 10_000
_MOST_HEAD_DIM = 2**16


def config_of(gguf: Gguf) -> Any:
    """A quantized file's has no dtype. Until a file is fetched, Llama 3's RoPE is left unscaled."""
    family = family_of(gguf)
    own = Metadata(gguf, f"{family.architecture}.")
    if not own.flag("attention.causal", True):
        raise own.unsupported("attention.causal")
    settings = _sizes(gguf, own) | _experts(family, own) | _peculiar(gguf, family, own)
    head_dim, context = settings["head_dim"], settings["max_position_embeddings"]
    rope = rope_of(gguf, family, head_dim, context)
    if DIVISORS in gguf.tensors and not isinstance(gguf, RemoteGguf):
        rope = divided(gguf, rope["rope_theta"], head_dim, context)
    tokens = named_tokens(gguf, settings["vocab_size"])
    settings |= {
        "architectures": [f"{family.stem}ForCausalLM"],
        "name_or_path": gguf.name,
        "dtype": float_dtype(gguf),
        "rope_parameters": rope,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "attention_bias": "blk.0.attn_output.bias" in gguf.tensors or family.is_gpt_oss,
        "bos_token_id": tokens["bos"],
        "eos_token_id": tokens["eos"],
    }
    with explaining_failure(gguf.name):  # Each class has checks of its own.
        return getattr(transformers, f"{family.stem}Config")(**settings)


def float_dtype(gguf: Gguf) -> torch.dtype | None:
    """That of its matrices, unless it is quantized. Norms and routers are always in F32."""
    encodings = {tensor.encoding for tensor in gguf.tensors.values()}
    if not encodings <= FLOAT_ENCODINGS.keys():
        return None
    narrow = encodings - {"F32"}
    return FLOAT_ENCODINGS[narrow.pop()] if len(narrow) == 1 else torch.float32


def _sizes(gguf: Gguf, own: Metadata) -> dict[str, Any]:
    layers = own.whole("block_count", most=_MOST_LAYERS)
    hidden, heads = own.whole("embedding_length"), own.whole("attention.head_count")
    groups = own.whole("attention.head_count_kv", heads)
    if heads % groups:
        raise own.wrong("attention.head_count_kv", f"a divisor of the {heads} heads")
    head_dim = own.whole("attention.key_length", hidden // heads)
    if head_dim % 2 or not 0 < head_dim <= _MOST_HEAD_DIM:
        raise FormatError(
            f"the heads of {gguf.name} have a size of {head_dim}, by its attention.key_length or "
            f"attention.head_count, and it must be an even number from 2 to {_MOST_HEAD_DIM:,}"
        )
    if own.whole("attention.value_length", head_dim) != head_dim:
        raise own.wrong("attention.value_length", f"that of the keys, {head_dim}")
    if EMBEDDINGS not in gguf.tensors:
        raise FormatError(f"{gguf.name} has no tensor {EMBEDDINGS}")
    rows = max((*gguf.tensors[EMBEDDINGS].shape, 1)[0], 1)
    return {
        "vocab_size": len(Metadata(gguf, "tokenizer.ggml.").each("tokens", str, ())) or rows,
        "hidden_size": hidden,
        "intermediate_size": own.whole("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": head_dim,
        "max_position_embeddings": own.whole("context_length"),
    }


def _experts(family: Family, own: Metadata) -> dict[str, Any]:
    if family.router is None:
        if own.whole("expert_count", 0, least=0):  # Such as Mixtral, which is filed under Llama.
            raise own.unsupported("expert_count")
        return {}
    count = own.whole("expert_count")
    return {
        "num_experts" if family.stem == "Qwen3Moe" else "num_local_experts": count,
        "num_experts_per_tok": own.whole("expert_used_count", most=count),
    }


def _peculiar(gguf: Gguf, family: Family, own: Metadata) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if family.stem in ("Llama", "Granite"):
        settings["mlp_bias"] = "blk.0.ffn_down.bias" in gguf.tensors
    if family.stem.startswith("Granite"):
        settings |= {
            "attention_multiplier": own.number("attention.scale", None)
            or _sizes(gguf, own)["head_dim"] ** -0.5,
            "embedding_multiplier": own.number("embedding_scale", None) or 1.0,
            "residual_multiplier": own.number("residual_scale", None) or 1.0,
            "logits_scaling": own.positive("logit_scale"),
        }
    if family.stem == "Qwen3Moe":
        settings["moe_intermediate_size"] = own.whole("expert_feed_forward_length")
        settings["norm_topk_prob"] = True
    if family.is_gpt_oss:
        settings["intermediate_size"] = own.whole("expert_feed_forward_length")
        settings["sliding_window"] = own.whole("attention.sliding_window")
        if own.whole("attention.sliding_window_pattern", 2) != 2:
            raise own.unsupported("attention.sliding_window_pattern")
    return settings
