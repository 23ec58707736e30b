"""Checks pretrained Granite MoE in Q4_K_M, as llama.cpp's tools make it.

Its perplexity must be within 1% of llama-perplexity's, on the same windows of tokens. And
`overspill generate` must chat from the one file with a third of its size as the budget, write
nothing to scratch, and say what it says with no budget. Exits with status 1 otherwise.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

import overspill

from .llama_cpp import LlamaCpp, add_options

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512
CHAT = "What is the capital of France?\nWhich river flows through it?\n"


@torch.no_grad()
def perplexity(path: Path, windows: torch.Tensor) -> float:
    model, losses = overspill.load(path, device="cpu"), []
    for tokens in windows:
        logits = model(tokens[None], logits_to_keep=WINDOW // 2).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[WINDOW // 2 + 1 :]).item())
    return math.exp(sum(losses) / len(losses))


def chat(path: Path, *flags: str) -> dict:
    command = [sys.executable, "-m", "overspill", "generate", str(path), "--device=cpu", "--json"]
    command += ["--max-new-tokens=32", *flags]
    done = subprocess.run(command, input=CHAT, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    parser.add_argument("--text", type=Path, required=True, help="what the perplexity is taken of")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--gguf", type=Path, help="the file, if it has been made already")
    options = parser.parse_args()
    tools = LlamaCpp(options.source, options.bin, options.python)
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name), options.gguf
        if path is None:
            floats = tools.convert(Path(snapshot_download(MODEL)), folder / "granite.gguf", "bf16")
            path = tools.quantize(floats, "Q4_K_M")
        theirs = tools.score(path, options.text, WINDOW, options.windows, folder)
        ours = perplexity(path, theirs.windows)
        gap = ours / theirs.perplexity - 1
        print(f"Perplexity is {ours:.4f}, and llama.cpp's {theirs.perplexity:.4f}: {gap:+.2%}")
        budget = path.stat().st_size // 3
        tight, ample = chat(path, f"--ram={budget}"), chat(path)
    print(f"With --ram={budget}:", json.dumps(tight, indent=1))
    verdicts = {
        "perplexity is within 1%": abs(gap) < 0.01,
        "the budget changes no token": tight["token_ids"] == ample["token_ids"],
        "the answers are right": "Paris" in tight["text"] and "Seine" in tight["text"],
        "the budget is kept": tight["report"]["peak_bytes"]["ram"] <= budget,
        "nothing is written": tight["report"]["moved_bytes"]["disk_written"] == 0,
    }
    for claim, holds in verdicts.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
