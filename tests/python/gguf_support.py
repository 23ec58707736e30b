"""Small GGUF files, each with the plain transformers model that it stands for."""

import dataclasses
import itertools
import re
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers as hf
from transformers.convert_slow_tokenizer import bytes_to_unicode

STEMS = {
    "llama": "Llama",
    "qwen3": "Qwen3",
    "qwen3moe": "Qwen3Moe",
    "granite": "Granite",
    "granitemoe": "GraniteMoe",
    "gpt-oss": "GptOss",
    "mistral3": "Mistral",
    "ministral3": "Ministral3",
    "mixtral": "Mixtral",
    "qwen2": "Qwen2",
    "qwen2moe": "Qwen2Moe",
    "qwen35": "Qwen3_5Text",
    "qwen35moe": "Qwen3_5MoeText",
    "gemma3": "Gemma3Text",
    "glm4moe": "Glm4Moe",
    "deepseek2": "DeepseekV3",
}
_FILED_UNDER = {"ministral3": "mistral3", "mixtral": "llama"}
_INTERLEAVED = "llama", "granite", "granitemoe", "mistral3", "ministral3", "mixtral"
COMMON = "Q4_K", "Q6_K", "Q8_0", "MXFP4"
QUANTIZED = *COMMON, "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "IQ4_NL", "IQ4_XS"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "Ġ Ġ", "1 2"]
TOKENS = [*SPECIAL, *bytes_to_unicode().values(), *(pair.replace(" ", "") for pair in MERGES)]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Where a block has its fp16 scales, and sizes for them that give values near 0.05.
_SCALES = {
    "Q4_0": {0: 1e-2},
    "Q4_1": {0: 1e-2, 2: -7.5e-2},
    "Q5_0": {0: 5e-3},
    "Q5_1": {0: 5e-3, 2: -7.5e-2},
    "Q8_0": {0: 7e-4},
    "Q2_K": {80: 3e-3, 82: 4.5e-3},
    "Q3_K": {108: 1.2e-3},
    "Q4_K": {0: 1.5e-4, 2: 1.1e-3},
    "Q5_K": {0: 7e-5, 2: 1.1e-3},
    "Q6_K": {208: 4e-5},
    "IQ4_NL": {0: 7e-4},
    "IQ4_XS": {0: 4e-5},
}
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in ("q_a", "q_b")},
    **{f"self_attn.{each}_a_layernorm": f"attn_{each}_a_norm" for each in ("q", "kv")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.": "ssm_",
    "mlp.shared_experts.": "mlp.shared_expert.",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{each}_proj": f"ffn_{each}_shexp" for each in ("gate", "up", "down")},
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **dict.fromkeys(["mlp.gate.", "mlp.router.", "block_sparse_moe.router."], "ffn_gate_inp."),
}


@dataclasses.dataclass
class TinyGguf:
    """Change `metadata` or `tensors` before `write`, for a file that is unusual or damaged."""

    metadata: dict
    tensors: dict  # By name: its bytes as an array of rows, and its encoding.
    model: torch.nn.Module  # In fp32, with the values that `gguf` decodes.

    def write(self, path, shards=1):
        """Returns the path of the first shard."""
        most = -(-len(self.tensors) // shards) if shards > 1 else 0
        writer = gguf.GGUFWriter(path, "", split_max_tensors=most)
        writer.kv_data[0].clear()
        for key, value in self.metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
        for name, (rows, encoding) in self.tensors.items():
            writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[encoding])
        first = writer.format_shard_names(Path(path))[0]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return str(first)


def random_rows(shape, encoding, rng):
    """The bytes of a tensor. Any bytes with sane scales are valid blocks."""
    kind = gguf.GGMLQuantizationType[encoding]
    if encoding not in QUANTIZED:
        return encode(rng.normal(0, 0.05, shape), encoding)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
    if encoding == "MXFP4":
        blocks[..., 0] = rng.integers(120, 123, blocks.shape[:-1])
    for at, scale in _SCALES.get(encoding, {}).items():
        scales = scale * rng.uniform(0.5, 1.5, (*blocks.shape[:-1], 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def encode(values, encoding="F32"):
    values = np.ascontiguousarray(values, np.float32)
    return gguf.quantize(values, gguf.GGMLQuantizationType[encoding]).view(np.uint8)


def decode(rows, encoding):
    return torch.tensor(gguf.dequantize(rows, gguf.GGMLQuantizationType[encoding]))


def tiny_config(architecture, **settings):
    sizes = {
        "vocab_size": len(TOKENS),
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e4},
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    granite = {"attention_multiplier": 0.1, "embedding_multiplier": 12.0}
    granite |= {"residual_multiplier": 0.22, "logits_scaling": 6.0, "tie_word_embeddings": True}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    qwen = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True}
    yarn = {"rope_type": "yarn", "rope_theta": 15e4, "factor": 8.0, "truncate": False}
    yarn["original_max_position_embeddings"] = 64
    scaled = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "mscale": 1.0}
    scaled |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 8}
    shared = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    shared["shared_expert_intermediate_size"] = 768
    linear = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 128}
    linear |= {"linear_value_head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
    linear["rope_parameters"] = sizes["rope_parameters"] | {"mrope_section": [3, 3, 2]}
    grouped = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
    grouped |= {"moe_intermediate_size": 256, "n_shared_experts": 2, "first_k_dense_replace": 1}
    grouped |= {"routed_scaling_factor": 2.5, "num_nextn_predict_layers": 0}
    latent = {"q_lora_rank": 512, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "v_head_dim": 64}
    latent |= {"qk_rope_head_dim": 16, "head_dim": 16, "num_key_value_heads": 4}
    latent |= {"rope_parameters": scaled, "rms_norm_eps": 1e-6, "scoring_func": "sigmoid"}
    gemma = {"num_hidden_layers": 6, "sliding_window": 4, "query_pre_attn_scalar": 64}
    gemma["rope_parameters"] = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 5e3},
    }
    own = {
        "mistral3": {"sliding_window": None, "head_dim": 128},
        "ministral3": {"rope_parameters": scaled | {"llama_4_scaling_beta": 0.1}},
        "mixtral": experts,
        "qwen2moe": shared,
        "qwen35": linear,
        "qwen35moe": linear | shared,
        "gemma3": gemma,
        "glm4moe": grouped | {"attention_bias": True, "use_qk_norm": True},
        "deepseek2": grouped | latent,
        "qwen3": {"head_dim": 128},
        "qwen3moe": qwen | {"moe_intermediate_size": 256},
        "granite": granite,
        "granitemoe": granite | experts,
        "gpt-oss": experts | {"sliding_window": 4, "rope_parameters": yarn},
    }.get(architecture, {})
    return getattr(hf, f"{STEMS[architecture]}Config")(**sizes | own | settings)


def tiny_gguf(architecture="llama", encodings=COMMON, seed=0, **settings):
    """Its matrices take `encodings` in turn. `settings` are those of the transformers config."""
    model = hf.AutoModelForCausalLM.from_config(tiny_config(architecture, **settings)).eval()
    rng, turns, tensors = np.random.default_rng(seed), itertools.cycle(encodings), {}

    def add(name, shape):
        if name.endswith("ssm_a"):
            tensors[name] = encode(-rng.uniform(0.1, 2, shape)), "F32"
        elif len(shape) > 1 and name.endswith("weight") and not re.search("gate_inp|conv1d", name):
            encoding = next(turns)
            if shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]][0]:
                encoding = "Q5_0"
            tensors[name] = random_rows(shape, encoding, rng), encoding
        else:
            tensors[name] = encode(rng.normal("norm" in name, 0.2, shape)), "F32"
        return decode(*tensors[name])

    fill(model, architecture, add)
    return TinyGguf(_metadata(architecture, model.config), tensors, model)


def fill(model, architecture, values_of):
    """`values_of` is given the name and shape of each tensor in a file of that model."""
    biases = [(name, each) for name, each in model.named_buffers() if name.endswith("bias")]
    for name, parameter in [*model.named_parameters(), *biases]:
        make = _expert_values if ".experts." in name else _values
        parameter.data.copy_(make(architecture, model.config, name, parameter.shape, values_of))


def _values(architecture, config, name, shape, add):
    if "kv_b_proj" in name:
        start, heads, rank = f"blk.{name.split('.')[2]}", config.num_attention_heads, shape[1]
        keys = add(f"{start}.attn_k_b.weight", (heads, rank, config.qk_nope_head_dim))
        values = add(f"{start}.attn_v_b.weight", (heads, config.v_head_dim, rank))
        return torch.cat([keys.mT, values], 1).flatten(0, 1)
    is_after = architecture.startswith(("gpt-oss", "gemma3", "glm4moe", "qwen35"))
    second_norm, is_linear = "post_attention_norm" if is_after else "ffn_norm", "linear_" in name
    for old, new in (_NAMES | {"post_attention_layernorm": second_norm}).items():
        name = name.replace(old, new)
    if is_linear:
        return _linear_values(config, name, shape, add)
    values = add(name, shape)
    if "norm" in name and architecture.startswith(("gemma3", "qwen35")):
        return values - 1
    is_rotated = name.split(".")[-2] in ("attn_q", "attn_k")
    if is_rotated and architecture in _INTERLEAVED:
        heads = values.unflatten(0, (-1, config.head_dim))
        return torch.cat([heads[:, ::2], heads[:, 1::2]], 1).flatten(0, 1)
    return values


def _linear_values(config, name, shape, add):
    values = add(name, (shape[0], shape[2]) if "conv1d" in name else shape).view(shape)
    if "norm" in name:
        return values
    heads, keys = config.linear_num_value_heads, config.linear_num_key_heads
    axis = 1 if "ssm_out" in name else 0
    size = 1 if shape[axis] == heads else config.linear_value_head_dim
    first = shape[axis] - heads * size
    places = [head % (heads // keys) * keys + head // (heads // keys) for head in range(heads)]
    order = [*range(first), *(first + place * size + i for place in places for i in range(size))]
    values = values.index_select(axis, torch.tensor(order))
    return torch.log(-values) if name.endswith("ssm_a") else values


def _expert_values(architecture, _, name, shape, add):
    is_bias = name.endswith("bias")
    pattern = f"blk.{name.split('.')[2]}.ffn_{{}}_exps.{'bias' if is_bias else 'weight'}"
    is_transposed = architecture == "gpt-oss" and not is_bias
    count, rows, *columns = (shape[0], shape[2], shape[1]) if is_transposed else shape
    if "down" in name:
        values = add(pattern.format("down"), (count, rows, *columns))
    else:
        halves = [add(pattern.format(h), (count, rows // 2, *columns)) for h in ("gate", "up")]
        values = torch.stack(halves, 2 if architecture == "gpt-oss" else 1).flatten(1, 2)
    return values.mT if is_transposed else values


def _metadata(architecture, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    is_scaled = rope["rope_type"] in ("linear", "yarn")
    settings = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.value_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.sliding_window": "sliding_window",
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "final_logit_softcapping": "final_logit_softcapping",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_shared_count": "n_shared_experts",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "expert_weights_scale": "routed_scaling_factor",
        "leading_dense_block_count": "first_k_dense_replace",
        "expert_count": "num_experts" if "qwen" in architecture else "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": (
            "intermediate_size" if architecture == "gpt-oss" else "moe_intermediate_size"
        ),
    }
    own = {key: getattr(config, name, None) for key, name in settings.items()} | {
        "rope.freq_base": rope["rope_theta"],
        "rope.scaling.type": is_scaled and rope["rope_type"],
        "rope.scaling.factor": is_scaled and rope["factor"],
        "rope.scaling.original_context_length": (
            is_scaled and rope.get("original_max_position_embeddings")
        ),
    }
    own |= _own_metadata(architecture, config)
    architecture = _FILED_UNDER.get(architecture, architecture)
    padding = [f"[PAD{token}]" for token in range(len(TOKENS), config.vocab_size)]
    kinds = [3] * len(SPECIAL) + [1] * (len(TOKENS) - len(SPECIAL)) + [5] * len(padding)
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": value for key, value in own.items() if value},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": TOKENS + padding,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": TEMPLATE,
    }


def _own_metadata(architecture, config):
    rope, own = config.rope_parameters, {}
    if architecture == "ministral3":
        own["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        own["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    if architecture == "gemma3":
        own["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
    if architecture in ("glm4moe", "deepseek2"):
        own |= {"expert_gating_func": 2, "expert_weights_norm": config.norm_topk_prob}
    if "partial_rotary_factor" in rope:
        own["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
    if architecture == "deepseek2":
        own |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "rope.dimension_count": config.qk_rope_head_dim,
            "rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0),
        }
    if architecture.startswith("qwen35"):
        own |= {
            "full_attention_interval": config.layer_types.index("full_attention") + 1,
            "rope.dimension_sections": [*rope["mrope_section"], 0],
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    return own
