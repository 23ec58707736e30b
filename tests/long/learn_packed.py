"""LoRA on a pretrained model's GGUF file learns examples/island.jsonl, and answers from it.

`overspill train --lora` must write nothing to scratch. `overspill generate` is then asked questions
that are worded differently from any that it trained on. Exits with status 1 unless the adapter
gives at least 7 of the 8 facts.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from .learn_facts import DATA, FACTS, HELD_OUT, overspill

ENOUGH = 7


def facts_known(model: Path, ram: str) -> int:
    known = 0
    for line, fact in zip(HELD_OUT.read_text().splitlines(), FACTS, strict=True):
        question = json.loads(line)["messages"][0]["content"]
        flags = "--max-new-tokens=24", f"--ram={ram}"
        answer = overspill("generate", model, "--prompt", question, *flags)["text"]
        known += fact in answer
        print(f"  {question} {answer!r}", flush=True)
    print(f"{model.name}: {known} of {len(FACTS)} facts", flush=True)
    return known


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="such as the Granite MoE that gguf_granite makes")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--ram", default="3GiB")
    parser.add_argument("--folder", help="where to work; the default is a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        adapter = Path(folder, "adapter")
        flags = [f"--data={DATA}", f"--eval-data={HELD_OUT}", f"--out={adapter}", "--lora=16"]
        flags += ["--seq=256", f"--epochs={options.epochs}", "--lr=1e-3", "--eval-every=16"]
        result = overspill("train", options.gguf, *flags, f"--ram={options.ram}")
        print(f"Losses {result['losses']}\nEvaluation losses {result['eval_losses']}", flush=True)
        verdicts = {
            "nothing is written": result["report"]["moved_bytes"]["disk_written"] == 0,
            "the adapter has the facts": facts_known(adapter, options.ram) >= ENOUGH,
        }
    for claim, holds in verdicts.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
