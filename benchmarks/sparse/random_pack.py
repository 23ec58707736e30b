"""Packs random weights in OPT-1.3B's shape, for speed.py where no model can be downloaded.

    python -m benchmarks.sparse.random_pack FOLDER

Each layer's first matrix has a low rank, so a predictor can learn it, and a bias that lets about a
twentieth of the neurons fire. That shows the speed of the machinery, and nothing of quality.
"""

import argparse
import statistics
from pathlib import Path

import torch
import transformers

from overspill._jobs.pack.samples import Sample
from overspill._jobs.pack.writing import OffloadArguments, write_pack

RANK = 64
FIRING = 0.05
SAMPLES, SAMPLE_TOKENS = 64, 128


def make_model(layers, device):
    config = transformers.OPTConfig(
        hidden_size=2048, ffn_dim=8192, num_attention_heads=32, num_hidden_layers=layers
    )
    with torch.device(device):
        model = transformers.OPTForCausalLM(config).requires_grad_(False)
        for layer in model.model.decoder.layers:
            product = torch.randn(config.ffn_dim, RANK) @ torch.randn(RANK, config.hidden_size)
            # The layer's inputs are normalised, so rows of unit length give standard scores.
            layer.fc1.weight.copy_(torch.nn.functional.normalize(product))
            layer.fc1.bias.fill_(statistics.NormalDist().inv_cdf(FIRING))
            # Random attention gives all tokens much the same, and so the same neurons would fire.
            layer.self_attn.out_proj.weight.mul_(0.01)
    return model.half()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="gets the folders model and pack")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = make_model(args.layers, args.device)
    model.save_pretrained(args.folder / "model")
    rows = torch.randint(model.config.vocab_size, (SAMPLES, SAMPLE_TOKENS)).tolist()
    del model
    write_pack(
        args.folder / "model",
        [Sample(row) for row in rows],
        args.folder / "pack",
        budgets=OffloadArguments(device=args.device),
    )


if __name__ == "__main__":
    main()
