"""Calling `overspill generate`, and plain transformers to compare it with."""

import json
from pathlib import Path

import torch
import transformers as hf

from cli_support import chat_tokenizer, overspill, result_of, turns
from overspill._models.language_classes import language_classes
from tests.long.tiny_configs import WITH_ENCODERS, tiny_config

TOKENIZER = chat_tokenizer()
STOP = TOKENIZER.convert_tokens_to_ids("<stop>")
LINES = "a", "Where?", "yes"


def lively(kind=hf.LlamaConfig, **settings):
    """Large weights make each token depend on the whole prompt."""
    sizes = {"hidden_size": 64, "intermediate_size": 136, "num_attention_heads": 4}
    defaults = {"vocab_size": len(TOKENIZER), "num_hidden_layers": 2, "num_key_value_heads": 4}
    config = kind(**sizes | defaults | settings, initializer_range=0.2, eos_token_id=0)
    return hf.AutoModelForCausalLM.from_config(config)


def lively_hybrid(model_type):
    config = tiny_config(model_type, WITH_ENCODERS)
    config.get_text_config().initializer_range = 0.1
    torch.manual_seed(0)
    return language_classes(config)[0](config).eval()


def stretched(kind, **rope):
    """Its frequencies change between the second prompt and the third."""
    rope |= {"rope_type": kind, "rope_theta": 1e4}
    return lively(rope_parameters=rope, max_position_embeddings=48 if kind == "dynamic" else 256)


FACTORS = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
FACTORS["original_max_position_embeddings"] = 48
HYBRID = {"layer_types": ["conv", "full_attention"]}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def generate(*flags, model="model", typed=None):
    return overspill("generate", model, "--device=cpu", "--max-new-tokens=8", *flags, typed=typed)


def plain_reply(model, messages, **settings):
    if isinstance(messages, str):
        prompt = TOKENIZER(messages, return_tensors="pt").input_ids
    else:
        prompt = TOKENIZER.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).input_ids
        settings["eos_token_id"] = [0, STOP]
    settings = {"max_new_tokens": 8, "do_sample": False} | settings
    prompt = prompt.to(model.device)
    tokens = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **settings)
    return tokens[0, prompt.shape[1] :].tolist()


def decode(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def plain_chat(model, **settings):
    """The tokens of all replies, each from the whole history."""
    said, expected = [], []
    for message in LINES:
        tokens = plain_reply(model.eval(), turns(*said, message), **settings)
        said += [message, decode(tokens)]
        expected += tokens
    return expected


def chat(*flags, model="model"):
    typed = "\n\n".join(LINES)
    return result_of(generate(*flags, "--json", model=model, typed=typed))["token_ids"]


def change(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))
