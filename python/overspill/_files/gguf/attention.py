"""Where the weights of a layer's attention lie in a GGUF file."""

from collections.abc import Iterator
from typing import Any

import torch

from ..._native import Encoding
from ..._torch.shuffles import TransposedRows, WovenColumns
from ..encoded import Encoded
from .families import Family
from .tensors import PLAIN, Derived, Tensors, Weights


def attention_weights(family: Family, config: Any, tensors: Tensors, layer: int) -> Weights:
    if family.is_qwen35 and config.layer_types[layer] == "linear_attention":
        module, weights = "linear_attn", _linear(config, tensors)
    elif family.is_deepseek:
        module, weights = "self_attn", _latent(config, tensors)
    else:
        module, weights = "self_attn", _plain(family, config, tensors)
    return {f"{module}.{name}": weight for name, weight in weights.items()}


def _plain(family: Family, config: Any, tensors: Tensors) -> Weights:
    hidden, head = config.hidden_size, config.head_dim
    inner, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    queries = 2 * inner if family.is_qwen35 else inner  # Each head has a gate beside its query.
    has_bias = getattr(config, "attention_bias", family.stem.startswith("Qwen2"))
    has_output_bias = has_bias and not family.stem.startswith(("Qwen2", "Glm4"))
    weave = (head // 2, 2) if family.interleaves_heads else PLAIN
    for kind, columns in ("weight", (hidden,)), ("bias", ()):
        rows = {f"attn_q.{kind}": queries, f"attn_k.{kind}": keys, f"attn_v.{kind}": keys}
        tensors.unfuse(f"attn_qkv.{kind}", rows, columns)
    weights = {
        **tensors.linear("q_proj", "attn_q", (queries, hidden), has_bias, weave),
        **tensors.linear("k_proj", "attn_k", (keys, hidden), has_bias, weave),
        **tensors.linear("v_proj", "attn_v", (keys, hidden), has_bias),
        **tensors.linear("o_proj", "attn_output", (hidden, inner), has_output_bias),
    }
    if getattr(config, "use_qk_norm", family.norms_heads):
        weights["q_norm.weight"] = tensors.norm("attn_q_norm", head)
        weights["k_norm.weight"] = tensors.norm("attn_k_norm", head)
    if family.is_gpt_oss:
        weights["sinks"] = tensors.vector("attn_sinks.weight", config.num_attention_heads)
    return weights


def _latent(config: Any, tensors: Tensors) -> Weights:
    """DeepSeek's."""
    hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    key, value, rotated = config.qk_nope_head_dim, config.v_head_dim, config.qk_rope_head_dim
    queries = heads * (key + rotated)
    if (query_rank := config.q_lora_rank) is None:
        weights = tensors.linear("q_proj", "attn_q", (queries, hidden))
    else:
        weights = {
            **tensors.linear("q_a_proj", "attn_q_a", (query_rank, hidden)),
            "q_a_layernorm.weight": tensors.norm("attn_q_a_norm", query_rank),
            **tensors.linear("q_b_proj", "attn_q_b", (queries, query_rank)),
        }
    shape = heads * (key + value), rank
    if tensors.has("attn_kv_b.weight"):
        weights |= tensors.linear("kv_b_proj", "attn_kv_b", shape)
    else:  # Newer files part it, and transpose each head's keys.
        keys = tensors.matrix("attn_k_b.weight", (heads, rank, key))
        values = tensors.matrix("attn_v_b.weight", (heads, value, rank))
        weights["kv_b_proj.weight"] = _by_heads(keys, values)
    return weights | {
        **tensors.linear("kv_a_proj_with_mqa", "attn_kv_a_mqa", (rank + rotated, hidden)),
        "kv_a_layernorm.weight": tensors.norm("attn_kv_a_norm", rank),
        **tensors.linear("o_proj", "attn_output", (hidden, heads * value)),
    }


def _by_heads(keys: Encoded, values: Encoded) -> Encoded | Derived:
    """A head's keys lie as any of its rows would, if those are whole groups of their encoding."""
    (heads, rank, key), (band,) = keys.shape, keys.bands
    shape, encoding = (heads * (key + values.rows), rank), Encoding.find(band.encoding)
    if encoding is None or rank % encoding.group_values:
        return Derived(shape, (keys, values), lambda k, v: torch.cat([k.mT, v], 1))
    bands = band._replace(rows=key), *values.bands
    return Encoded(shape, bands, rank, shuffle=TransposedRows(key))


def _linear(config: Any, tensors: Tensors) -> Weights:
    """Qwen 3.5's gated delta rule.

    Several heads of values share a head of keys. transformers has those side by side, where the
    file has the first of each key's, then the second of each, and so on.
    """
    hidden, head = config.hidden_size, config.linear_value_head_dim
    heads, groups = config.linear_num_value_heads, config.linear_num_key_heads
    inner, before = heads * head, 2 * groups * config.linear_key_head_dim
    channels, taps = before + inner, config.linear_conv_kernel_dim
    is_moved = 1 not in (weave := (heads // groups, groups))
    weave = weave if is_moved else PLAIN

    def spans(first: int) -> Iterator[range]:
        """The values' rows start at `first`."""
        if not is_moved:
            yield range(first + inner)
            return
        if first:
            yield range(first)
        for group in range(groups):
            starts = range(first + group * head, first + inner, groups * head)
            yield from (range(start, start + head) for start in starts)

    rows = {"attn_qkv.weight": channels, "attn_gate.weight": inner}
    tensors.unfuse("attn_qkv_gate.weight", rows, (hidden,))
    rows = {"ssm_beta.weight": heads, "ssm_alpha.weight": heads}
    tensors.unfuse("ssm_beta_alpha.weight", rows, (hidden,))
    mixed = tensors.gathered("attn_qkv.weight", (channels, hidden), spans(before))
    kernels = tensors.gathered("ssm_conv1d.weight", (channels, taps), spans(before))
    decays = tensors.vector("ssm_a", heads, weave)
    output = tensors.matrix("ssm_out.weight", (hidden, inner))
    return {
        "in_proj_qkv.weight": mixed,
        "in_proj_z.weight": tensors.gathered("attn_gate.weight", (inner, hidden), spans(0)),
        "in_proj_b.weight": tensors.matrix("ssm_beta.weight", (heads, hidden), weave),
        "in_proj_a.weight": tensors.matrix("ssm_alpha.weight", (heads, hidden), weave),
        "conv1d.weight": kernels._replace(shape=(channels, 1, taps)),
        "dt_bias": tensors.vector("ssm_dt.bias", heads, weave),
        "A_log": Derived((heads,), (decays,), lambda a: a.neg().log()),
        "norm.weight": tensors.vector("ssm_norm.weight", head),
        "out_proj.weight": output._replace(shuffle=WovenColumns(*weave) if is_moved else None),
    }
