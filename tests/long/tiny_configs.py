"""Shrinks the default config of any transformers architecture, by the names of its settings."""

import dataclasses
import functools
import inspect
import operator
from typing import Any

import transformers

SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embedding_size embed_dim word_embed_proj_dim "
    "lru_width attention_hidden_size embedding_dim input_embedding_size output_embedding_size",
    96: "intermediate_size ffn_dim d_ff n_inner d_inner decoder_ffn_dim encoder_ffn_dim dff dim_ff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size q_lora_rank kv_lora_rank moe_shared_expert_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads num_key_value_heads num_kv_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads "
    "num_decoder_attention_heads num_encoder_attention_heads zero_expert_num "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_decoder_layers num_encoder_layers num_blocks",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group n_shared_experts mamba_n_groups n_groups",
    16: "head_dim d_head d_kv kv_channels v_head_dim dim_head linear_key_head_dim mamba_d_head "
    "linear_value_head_dim mamba_head_dim index_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state "
    "state_size ssm_state_size mamba_chunk_size chunk_size",
    128: "vocab_size unpadded_vocab_size vocab_size_per_layer_input mamba_d_ssm",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
# For multimodal models, whose encoders must end in the width of the text layers.
_JOINTS = "out_hidden_size text_hidden_size projection_dim output_dim hidden_dim codebook_dim"
WITH_ENCODERS = SMALL | dict.fromkeys(_JOINTS.split(), 64) | {"depth": 1}
# Rotary positions with several axes are cut into sections that add up to a head of the usual size.
WITH_WHOLE_HEADS = [
    {name: width if size == 64 else size for name, size in WITH_ENCODERS.items()}
    | dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads"], 1)
    | {"head_dim": width, "qk_rope_head_dim": 64}
    for width in (128, 64)
]
# Where an architecture's settings must agree in a way that their names do not tell.
EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 64},
    },
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    # Its dropout draws new seeds from the system, so no two runs would agree.
    "reformer": {
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "attention_head_size": 16,
    },
    "zamba": {
        "attention_hidden_size": 128,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_hidden_layers": 6,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
}
_NARROW_CODES = {"vq_config.base_channels": 32, "vq_config.channel_multiplier": [1, 1]}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# The same for multimodal models, by each setting's path.
NESTED_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "chameleon": _NARROW_CODES | {"vocabulary_map": {"<image>": 100, "IMGIMGAZ": 101}},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"] * 2},
    "emu3": _NARROW_CODES | {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}},
    "gemma3n": {  # It needs timm.
        "text_config.num_kv_shared_layers": 0,
        "text_config.intermediate_size": 96,
        "vision_config.architecture": "test_resnet",
    },
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "janus": _NARROW_CODES,
    "molmo2": {"adapter_config.vision_feature_layer": [1, 2]},
    "molmo3": {"adapter_config.vision_feature_layer": [1, 2]},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp": {f"text_config.{name}": value for name, value in _INDEXER.items()},
    "qwen4_exp_text": _INDEXER,
}


def tiny_config(model_type: str, sizes: dict[str, int] = SMALL) -> Any:
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(kind(), sizes) | EXCEPTIONS.get(model_type, {})
    for path, value in NESTED_EXCEPTIONS.get(model_type, {}).items():
        *parents, name = path.split(".")
        functools.reduce(operator.getitem, parents, settings)[name] = value
    return kind(**settings)


def _shrunk(default: Any, sizes: dict[str, int]) -> dict[str, Any]:
    """The arguments that make a small config. Settings derived from others are left to follow."""
    names = (
        {field.name for field in dataclasses.fields(default)}
        if dataclasses.is_dataclass(default)
        else set()
    )
    declared = inspect.signature(type(default)).parameters
    settings: dict[str, Any] = {}
    for name in names | set(declared):
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, sizes) | {"model_type": value.model_type}
        elif name in sizes and (type(value) is int or (value is None and name in NEVER_UNSET)):
            settings[name] = sizes[name]
        elif name.endswith("_token_id") and value is not None:
            settings[name] = value if type(value) is int and value < 3 else 2
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    return settings


NEVER_UNSET = {
    "head_dim",
    "n_shared_experts",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "num_experts",
    "n_group",
    "topk_group",
}
