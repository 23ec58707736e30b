"""Tiny ReLU models, and packs of them."""

import numpy as np
import torch
import transformers

from overspill._jobs.pack.samples import Sample
from overspill._jobs.pack.writing import OffloadArguments, write_pack

KINDS = ["opt", "llama", "t5", "gated t5"]


def relu_model(kind, width=32, neurons=96, layers=2, vocabulary=320):
    if kind.endswith("t5"):
        config = transformers.T5Config(
            vocab_size=vocabulary,
            d_model=width,
            d_kv=8,
            d_ff=neurons,
            num_layers=layers,
            num_heads=2,
            feed_forward_proj="gated-relu" if kind == "gated t5" else "relu",
            decoder_start_token_id=0,
        )
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
    }
    if kind == "llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=neurons, hidden_act="relu")
        return transformers.LlamaForCausalLM(config).eval()
    model = transformers.OPTForCausalLM(transformers.OPTConfig(**sizes, ffn_dim=neurons))
    for layer in model.model.decoder.layers:  # So that few neurons fire, as in a trained model.
        torch.nn.init.normal_(layer.fc1.bias, -0.025 * width**0.5, 0.02)
    return model.eval()


def random_samples(model, count=40, seed=0):
    generator = np.random.default_rng(seed)

    def row():
        return generator.integers(model.config.vocab_size, size=generator.integers(8, 40)).tolist()

    return [Sample(row(), row() if model.config.is_encoder_decoder else None) for _ in range(count)]


def pack_of(model, folder, budgets=None, **options):
    """Saves the model in `folder/model`, if it is not there, and packs it into `folder/pack`."""
    if not (folder / "model").exists():
        model.save_pretrained(folder / "model")
    budgets = OffloadArguments(**budgets or {"device": "cpu"})
    samples = random_samples(model)
    return write_pack(folder / "model", samples, folder / "pack", budgets=budgets, **options)


def values_at(path, offset, elements, dtype):
    raw = np.fromfile(path, np.uint8, elements * dtype.itemsize, offset=offset)
    return torch.from_numpy(raw).view(dtype)


def predictor_of(layer):
    a, b, c = (values_at(*part).float() for part in (layer.a, layer.b, layer.c))
    return a.view(layer.rank, layer.width), b.view(layer.neurons, layer.rank), c
