"""The walk-through in docs/training.md, with its results checked.

A pretrained chat model learns the facts in examples/island.jsonl, in full and with LoRA, under a
budget that forces a spill. `overspill generate` is then asked questions that are worded differently
from any that it trained on. The losses are compared with a plain transformers loop, in memory, that
takes the same conversations in each step, one at a time.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from overspill._data.batch_rows import BatchRows
from overspill._data.corpus import Corpus, Lengths
from overspill._data.encoding import Encoder, unmarked
from overspill._data.file_rows import Tally
from overspill._data.files import read_examples
from overspill._data.settings import FieldSettings
from overspill._models.chat.chat_template import ChatTemplate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parents[2] / "examples/island.jsonl"
HELD_OUT = DATA.with_name("island-eval.jsonl")
FACTS = ["Pebble", "7:40", "skarls", "Teasel", "plum soup", "312", "purple otter", "October"]
SEQ = 256
# Epochs, rate, rank and RAM.
RUNS = {"full": (4, 2e-4, None, "900MiB"), "lora": (8, 1e-3, 16, "400MiB")}


def overspill(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "overspill", *map(str, arguments), "--device=cpu", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def plain_losses(rate: float, rank: int | None, steps: int, folder: Path) -> list[float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    encoder = Encoder(tokenizer, ChatTemplate(tokenizer, [tokenizer.eos_token_id]))
    corpus = Corpus(
        read_examples([DATA], FieldSettings(None, None, None), Tally()),
        encoder,
        Lengths(SEQ, SEQ),
        folder,
        Tally(),
    )
    order = BatchRows(corpus, corpus.spans(), SEQ, packed=True, seed=0).shuffled(1, seed=0)

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if rank:
        torch.manual_seed(0)
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p], "weight_decay": 0.01 * (p.dim() > 1)} for p in trained]
    optimizer = torch.optim.AdamW(groups, lr=rate)
    warmup, losses = math.ceil(0.03 * steps), []
    for step, (row,) in zip(range(steps), order, strict=False):
        count = sum(int((marked[1:] >= 0).sum()) for marked in row)
        losses.append(0.0)
        for marked in row:
            tokens = torch.tensor(unmarked(marked)).long()[None]
            labels = tokens.masked_fill(torch.tensor(marked < 0), -100)
            loss = model(input_ids=tokens, labels=labels, num_items_in_batch=count).loss
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        decay = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = rate * ((step + 1) / warmup if step < warmup else decay)
        optimizer.step()
        optimizer.zero_grad()
    return losses


def facts_known(model: object) -> int:
    known = 0
    for line, fact in zip(HELD_OUT.read_text().splitlines(), FACTS, strict=True):
        question = json.loads(line)["messages"][0]["content"]
        flags = ["--max-new-tokens=24", "--dtype=float32", "--ram=400MiB"]
        answer = overspill("generate", model, "--prompt", question, *flags)["text"]
        known += fact in answer
        print(f"  {question} {answer!r}", flush=True)
    return known


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=["before", *RUNS])
    parser.add_argument("--folder", help="where to work; the default is a temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name in args.runs:
            if name == "before":
                print(f"before: {facts_known(MODEL)} of {len(FACTS)} facts", flush=True)
                continue
            (epochs, rate, rank, ram), out = RUNS[name], Path(folder, name)
            flags = [f"--data={DATA}", f"--eval-data={HELD_OUT}", f"--out={out}", f"--ram={ram}"]
            flags += [f"--seq={SEQ}", f"--epochs={epochs}", f"--lr={rate}", "--eval-every=7"]
            result = overspill(
                "train", MODEL, *flags, "--dtype=float32", *[f"--lora={rank}"] * bool(rank)
            )
            losses, placement = result["losses"], result["report"]["placement_bytes"]
            spilled = sum(role["disk"] for role in placement.values()) / 2**20
            print(f"{name}: {spilled:.0f} MiB on disk, evaluation losses {result['eval_losses']}")
            print(f"{name}: {facts_known(out)} of {len(FACTS)} facts", flush=True)
            expected = plain_losses(rate, rank, len(losses), Path(folder))
            gap = max(abs(ours - plain) for ours, plain in zip(losses, expected, strict=True))
            print(f"{name}: {len(losses)} losses, within {gap:.1e} of the plain loop's", flush=True)


if __name__ == "__main__":
    main()
