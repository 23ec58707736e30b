"""Each technique's share of sparse decoding: bytes and milliseconds a token, in one budget.

    python -m benchmarks.sparse.speed PACK

The budget is the weights outside the feed-forward layers plus a third of those inside, predictors
included. An encoder counts for neither, since it runs once for a prompt. Each row runs in its own
process, and reads with direct I/O. The model must also fit in memory, for the reference. With
`--device cuda` the budget is on the GPU, except for 64 MiB of RAM that reads pass through. Two
more rows then have RAM for all the neurons that the GPU lacks.
"""

import argparse
import concurrent.futures
import itertools
import json
import multiprocessing
import os
import random
import statistics
import time
import warnings
from pathlib import Path

from ..common import drive
from ..common.forking import fork_after_importing

PROMPT = (
    "translate English to French: The harbour froze early that winter, and the boats stayed where "
    "they were until April. Nobody in the village could remember a colder year, although the "
    "oldest of the fishermen said that his father had once walked across the bay to buy flour, "
    "and had come home the same evening with a sledge."
)
RANDOM_PROMPT_TOKENS = 64
NAIVE_BYTES = 96 * 2**20
STAGING_BYTES = 64 * 2**20
# The mode, and the techniques that it goes without.
ROWS = {
    "in memory": (None, ""),
    "naive": ("off", ""),
    "part resident": ("off", ""),
    "exact": ("exact", ""),
    "with predictor": ("predicted", "window,bundling"),
    "with window": ("predicted", "bundling"),
    "with bundling": ("predicted", ""),
    "with RAM": ("predicted", "cores"),
    "with the cores": ("predicted", ""),
}
ROWS_WITH_RAM = "with RAM", "with the cores"


def plain_model(folder):
    import transformers

    from overspill._files.pack import read_pack

    pack = read_pack(folder)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(pack.source, revision=pack.revision, dtype=pack.dtype), pack


def budget_of(folder):
    model, pack = plain_model(folder)
    used = set(model.get_decoder().parameters()) | set(model.get_output_embeddings().parameters())
    inside = sum(layer.neurons * layer.vectors * layer.width for layer in pack.layers)
    inside *= pack.dtype.itemsize
    return sum(p.nbytes for p in used) - inside + inside // 3, pack.records_path


def budgets_on(device, budget):
    if device == "cpu":
        return {"ram": budget}
    return {"gpu": max(budget - STAGING_BYTES, NAIVE_BYTES), "ram": STAGING_BYTES}


def prompt_for(model, folder, args):
    """As arguments of `generate`."""
    import torch
    import transformers

    if not args.random_tokens:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return tokenizer(args.prompt, return_tensors="pt").to(args.device)
    tokens = random.Random(0).sample(range(model.config.vocab_size), RANDOM_PROMPT_TOKENS)
    # Random weights would say one token over and over, and the window would never miss.
    return {"input_ids": torch.tensor([tokens], device=args.device), "no_repeat_ngram_size": 1}


def decode(row, folder, budget, args):
    mode, os.environ["OVERSPILL_SPARSE_WITHOUT"] = ROWS[row]
    if mode in ("exact", "predicted"):  # As in `overspill generate`. It would slow the others.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    import torch

    import overspill

    warnings.filterwarnings("ignore", "Predicted sparsity")
    torch.backends.cuda.enable_cudnn_sdp(False)
    if mode is None:
        model = plain_model(folder)[0].to(args.device)
    else:
        budgets = budgets_on(args.device, NAIVE_BYTES if row == "naive" else budget)
        if row in ROWS_WITH_RAM:
            del budgets["ram"]
        model = overspill.load(folder, sparse=mode, device=args.device, **budgets)
    marks = []

    def mark(*_):
        if args.device != "cpu":
            torch.cuda.current_stream().synchronize()
        ended = time.perf_counter()
        read = overspill.report(model).moved_bytes["disk_read"] if mode else 0
        marks.append((ended, read, drive.kernel_counters()["read"], time.perf_counter()))

    model.register_forward_hook(mark)
    tokens = min(args.tokens, 10) if row == "naive" else args.tokens
    outputs = model.generate(
        **prompt_for(model, folder, args),
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    seconds = [after[0] - before[-1] for before, after in itertools.pairwise(marks)]
    return {
        "row": row,
        "seconds": seconds,
        "bytes": (marks[-1][1] - marks[0][1]) / len(seconds),
        "kernel_bytes": (marks[-1][2] - marks[0][2]) / len(seconds),
        "token_ids": outputs.sequences[0, -tokens:].tolist(),
        "logits": torch.cat(outputs.logits).cpu().numpy(),
        "report": overspill.report(model).to_dict() if mode else None,
    }


def in_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def agreement(result, reference):
    pairs = list(zip(result["token_ids"], reference["token_ids"], strict=False))
    same = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    compared = min(same + 1, len(pairs))
    largest = abs(result["logits"][:compared] - reference["logits"][:compared]).max()
    return f"first {same} of {len(pairs)} tokens, logits within {largest:.1e}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pack")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=1, help="each runs every row in turn")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--random-tokens", action="store_true", help="for random_pack.py's pack")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    args.rows = [row for row in args.rows if args.device == "cuda" or row not in ROWS_WITH_RAM]
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if args.device == "cpu":  # Each row sets how PyTorch's threads spin, and so imports it afresh.
        multiprocessing.set_start_method("spawn")
    else:
        fork_after_importing("transformers.models.opt.modeling_opt")
    budget, records = in_process(budget_of, args.pack)
    reference, means = None, {row: [] for row in args.rows}
    for row in args.rounds * args.rows:
        result = in_process(decode, row, args.pack, budget, args)
        reference = result if row == "in memory" else reference
        milliseconds = [1000 * each for each in result["seconds"]]
        means[row].append(statistics.fmean(milliseconds))
        print(
            f"{row:15} {result['bytes'] / 1e6:7.1f} MB a token (kernel "
            f"{result['kernel_bytes'] / 1e6:.1f})  {means[row][-1]:6.1f} ms "
            f"(median {statistics.median(milliseconds):.1f}, {min(milliseconds):.1f} to "
            f"{max(milliseconds):.1f})  {agreement(result, reference) if reference else ''}",
            flush=True,
        )
        if args.out:
            with args.out.open("a") as file:
                print(json.dumps(result | {"logits": None}), file=file)
    for row, times in means.items() if args.rounds > 1 else ():
        print(
            f"{row:15} over the rounds: median {statistics.median(times):.0f} ms, "
            f"{min(times):.0f} to {max(times):.0f}"
        )
    rate = drive.sustained_read_rate([Path(records)])
    print(f"Budget: {budget / 2**20:.0f} MiB. The disk reads {rate / 1e9:.2f} GB/s in sequence.")


if __name__ == "__main__":
    main()
