"""Rewrites a Llama or GraniteMoE checkpoint for llama.cpp, with the same bf16 values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import safetensors.torch
import torch
import transformers

from .job import Model

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}


def convert(model: Model, path: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(model.folder)
    if config.model_type not in _ARCHITECTURES or config.rope_parameters["rope_type"] != "default":
        raise SystemExit(f"cannot convert this {config.model_type}: put its GGUF file at {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    writer = gguf.GGUFWriter(draft, config.model_type)
    _describe(writer, config)
    for name, tensor in _tensors(model, config):
        # llama.cpp takes norms and routers only in fp32.
        if tensor.dim() == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, tensor.float().numpy())
        else:
            raw = tensor.bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.rename(path)


def _describe(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    # Tokens go in and come out as ids, so each is spelled as its number.
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"[{index}]" for index in range(config.vocab_size)])
    writer.add_eos_token_id(config.eos_token_id)


def _tensors(model: Model, config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for file in model.files():
        for name, tensor in safetensors.torch.load_file(file).items():
            *_, module, _ = parts = name.split(".")
            if module == "input_linear":
                for kind, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                    yield f"blk.{parts[2]}.ffn_{kind}_exps.weight", half
                continue
            if module in heads:
                # llama.cpp rotates neighbouring values, and transformers the two halves of a head.
                halves = tensor.unflatten(0, (heads[module], 2, -1))
                tensor = halves.transpose(1, 2).reshape(tensor.shape)
            yield names.get_name(name, try_suffixes=[".weight"]), tensor
