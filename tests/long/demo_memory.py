"""The demo's whole process peaks at under half of what the same training takes in plain PyTorch."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/demo.py"


def train_plainly() -> None:
    """With gradient checkpointing, as the demo has it. The peak has settled after three steps."""
    import runpy

    import torch
    import transformers

    demo = runpy.run_path(str(DEMO))
    model = transformers.AutoModelForCausalLM.from_pretrained(demo["MODEL"]).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        tokens = torch.randint(model.config.vocab_size, (demo["BATCH"], demo["SEQ"]))
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def peak_mib(*arguments: str | Path) -> int:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return usage.ru_maxrss // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true", help="only train in plain PyTorch")
    if parser.parse_args().plain:
        return train_plainly()
    demo, plain = peak_mib(DEMO), peak_mib(__file__, "--plain")
    print(f"demo {demo:,} MiB, plain PyTorch {plain:,} MiB: {demo / plain:.0%}")
    sys.exit(2 * demo >= plain)


if __name__ == "__main__":
    main()
