"""Under any cap on memory, a command with default settings finishes or is refused before any work.

Runs `train`, `train --lora` and `generate` on the CPU in cgroups of several sizes, and prints what
became of each. It exits with 1 if any was killed, or failed in another way.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common.memory_cap import Cap, evict, new_cap, parent_cgroup

TRAIN = ["train", "model", "--data=rows.jsonl", "--out=out", "--steps=2"]
JOBS = {
    "train": TRAIN,
    "lora": [*TRAIN, "--lora=8"],
    "generate": ["generate", "model", "--prompt=" + "door 1 floor 2. " * 64, "--max-new-tokens=8"],
}
_REFUSED = 2


def save_inputs(folder: Path, args: argparse.Namespace) -> None:
    """A random Llama with a token for each byte, and text for it."""
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<stop>")
    tokenizer.save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        vocab_size=args.vocabulary,
        hidden_size=args.hidden,
        intermediate_size=2 * args.hidden,
        num_hidden_layers=args.layers,
        num_attention_heads=8,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    rows = ({"text": f"door {i} floor {i}. " * 10} for i in range(100))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def outcome(job: str, cap: Cap, folder: Path) -> tuple[bool, str]:
    """Whether it is one of the two that are allowed, and what happened."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    evict((folder / "model").iterdir())  # So that the cgroup is charged for reading them.
    run = subprocess.run(
        [sys.executable, "-m", "overspill", *JOBS[job], "--device=cpu", "--json"],
        cwd=folder,
        preexec_fn=cap.join,
        capture_output=True,
        text=True,
        check=False,
    )
    last = run.stderr.strip().rpartition("\n")[2]
    if run.returncode == _REFUSED and "RAM" in last and not re.search("(?m)^Loading", run.stderr):
        return True, f"refused: {last.removeprefix('overspill: ')}"
    if run.returncode != 0:
        return False, f"FAILED with status {run.returncode}: {last}"
    result = json.loads(run.stdout)
    budget = result["report"]["budget_bytes"]["ram"] >> 20
    batch = f", batch {result['batch']}" if "batch" in result else ""
    return True, f"finished: budget {budget} MiB{batch}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    limits = [400, 500, 600, 700, 800, 1000, 1400]
    parser.add_argument("--limits", nargs="+", type=int, default=limits, metavar="MIB")
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--vocabulary", type=int, default=320)
    args = parser.parse_args()
    all_allowed = True
    with tempfile.TemporaryDirectory(dir=".") as name, parent_cgroup() as parent:
        folder = Path(name).absolute()
        # In another process, so that this one maps no library for the commands to share.
        maker = multiprocessing.Process(target=save_inputs, args=[folder, args])
        maker.start()
        maker.join()
        for job in args.jobs:
            for limit in args.limits:
                start = time.monotonic()
                with new_cap(parent, limit << 20) as cap:
                    is_allowed, text = outcome(job, cap, folder)
                seconds = time.monotonic() - start
                print(f"{job:<9}{limit:>6} MiB{seconds:>6.0f} s  {text}", flush=True)
                all_allowed &= is_allowed
    sys.exit(not all_allowed)


if __name__ == "__main__":
    main()
