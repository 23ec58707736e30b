"""Fully fine-tunes GPT-2 on Python's reference manual, in under half of plain PyTorch's memory.

It computes on the CPU, so that its figures hold with or without a GPU.
"""

import resource
import runpy
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import overspill

MODEL = "openai-community/gpt2"
STATE_MIB = 1899  # 124 million parameters, each with an fp32 weight, a gradient and two moments.
PROMPT = 'The "return" statement'
TOPICS = ["return", "break", "continue", "pass", "assert", "del", "while"]
HELD_OUT = "yield"
OUT = Path("demo-output")
RAM = "128MiB"
STEPS, BATCH, SEQ = 16, 2, 128


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def show(source: str | Path) -> float:
    """Prints a sample, and returns the model's loss on a topic that it is not trained on."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = overspill.load(source, ram=RAM, device="cpu")
    prompt = tokenizer(PROMPT, return_tensors="pt")
    sample = model.generate(**prompt, max_new_tokens=40, no_repeat_ngram_size=3)
    print(tokenizer.decode(sample[0]), flush=True)
    tokens = tokenizer(topics[HELD_OUT], return_tensors="pt").input_ids[:, :256]
    with torch.no_grad():
        return model(input_ids=tokens, labels=tokens).loss.item()


def run_command(*arguments: str) -> None:
    """In this process, since a second one would have a second copy of PyTorch."""
    print("$ overspill", *arguments, flush=True)
    sys.argv = ["overspill", *arguments]
    try:
        runpy.run_module("overspill", run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shutil.rmtree(OUT / "model", ignore_errors=True)  # The last demo's.
    OUT.mkdir(exist_ok=True)
    data = OUT / "python-manual.txt"
    data.write_text("\n".join(topics[name] for name in TOPICS), encoding="utf-8")

    heading(f"{MODEL} before training")
    before = show(MODEL)

    heading(f"Training {STATE_MIB} MiB of state in a budget of {RAM}")
    arguments = ["train", MODEL, f"--data={data}", f"--out={OUT / 'model'}"]
    arguments += [f"--steps={STEPS}", f"--batch={BATCH}", f"--seq={SEQ}", "--lr=1e-4", "--warmup=2"]
    run_command(*arguments, f"--ram={RAM}", "--device=cpu")

    heading("After training")
    after = show(OUT / "model")
    print(f"\nLoss on a topic that it was not trained on: {before:.3f} before, {after:.3f} after")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"This whole process, PyTorch included, took at most {peak:,} MiB of RAM.")

    heading("On your own data")
    print(f".venv/bin/overspill train {MODEL} --data your-file.txt --out your-model")
    print(".venv/bin/overspill generate your-model --prompt 'Some text to continue'")


if __name__ == "__main__":
    try:
        main()
    except overspill.Error as error:
        raise SystemExit(f"overspill: {error}") from None
