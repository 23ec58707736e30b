"""Answers many prompts from one GGUF file, with `overspill generate --prompts` and llama-server.

    python -m benchmarks.decoding.batches.compare llama-8b --gpu 10 --models /dev/shm

The weights and the prompts are random, and decoding is greedy. Times start once the model has
loaded. overspill then takes a second turn of a long conversation. llama-server comes from the
PATH, and is measured with the number of slots that did best in short trials.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import multiprocessing
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from ...common import gpu_memory, random_gguf
from ...common.shapes import SHAPES, Shape
from .job import Job
from .peer import Slots, run_peer

SYSTEMS = "overspill", "llama.cpp"
GIB = 2**30


def shape_of(args: argparse.Namespace) -> Shape:
    shape = SHAPES[args.model].narrowed() if args.narrow else SHAPES[args.model]
    return dataclasses.replace(shape, layers=args.layers or shape.layers)


def prepare(args: argparse.Namespace, shape: Shape) -> Path:
    path = args.models / f"{args.model}-{shape.layers}-layers{'-narrow' * args.narrow}-words.gguf"
    if not path.exists():
        args.models.mkdir(parents=True, exist_ok=True)
        random_gguf.write(shape, path, with_tokenizer=True)
    return path


def _run_own(job: Job, args: argparse.Namespace) -> dict[str, Any]:
    from .own import run

    gpu_bytes = int((args.gpu - args.gpu_reserve) * GIB) if args.gpu else None
    return run(job, gpu_bytes, args.ram and int(args.ram * GIB), args.history)


def run_own(job: Job, args: argparse.Namespace) -> dict[str, Any]:
    """In a process of its own, so that the card is free afterwards."""
    context = multiprocessing.get_context("spawn")
    with (
        gpu_memory.Peak(bool(job.gpu_bytes)) as peak,
        concurrent.futures.ProcessPoolExecutor(1, context) as process,
    ):
        return process.submit(_run_own, job, args).result() | {"gpu_bytes": peak.bytes}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", choices=SHAPES)
    add("--systems", nargs="*", choices=SYSTEMS, default=SYSTEMS, help="none only writes the model")
    add("--gpu", type=float, help="GiB for each whole process. Without it, the CPU computes")
    add("--prompts", type=int, default=256)
    add("--length", type=int, default=256, help="tokens in each prompt")
    add("--new", type=int, default=128, help="tokens in each reply")
    add("--layers", type=int, help="shortens the model")
    add("--narrow", action="store_true", help="makes it tiny, to try a command")
    add("--models", type=Path, default=Path("build/models"), help="keeps the random weights")
    add("--out", type=Path, help="a JSON Lines file to add the results to")
    add = parser.add_argument_group("overspill").add_argument
    add("--gpu-reserve", type=float, default=1.75, help="GiB of --gpu left out of its budget")
    add("--ram", type=float, help="its budget in GiB, in place of an automatic one")
    add("--history", type=int, default=8192, help="tokens before the second turn. 0 for none")
    add = parser.add_argument_group("llama.cpp").add_argument
    add("--server", default=shutil.which("llama-server"), help="its program")
    add(
        "--slots",
        nargs="+",
        type=Slots.parse,
        default=list(map(Slots.parse, ["86", "128-unified", "256-host"])),
        help="counts to try. -unified shares one KV cache among them, and -host keeps it in RAM",
    )
    add("--micro-batch", type=int, default=2048, help="tokens")
    args = parser.parse_args()
    if "llama.cpp" in args.systems and not args.server:
        parser.error("llama.cpp needs llama-server on the PATH, or as --server")
    if args.gpu and args.gpu <= args.gpu_reserve:
        parser.error("--gpu must be more than its reserve")
    return args


def main() -> None:
    args, began = parse_arguments(), time.perf_counter()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    path = prepare(args, shape := shape_of(args))
    print(f"{path.name}: ready in {time.perf_counter() - began:.0f} s", flush=True)
    prompts = np.random.default_rng(0).integers(shape.vocabulary, size=(args.prompts, args.length))
    job = Job(path, shape, prompts.tolist(), args.new, int((args.gpu or 0) * GIB))
    results = []
    for system in args.systems:
        if system == "overspill":
            result = run_own(job, args)
        else:
            result = run_peer(job, args.server, args.slots, args.micro_batch)
        results.append(result := {"system": system, "model": path.stem} | result)
        print(
            f"{system}: {result['tokens_per_second']:,.1f} tokens/s, {result['seconds']:.1f} s, "
            f"{result['gpu_bytes'] / GIB:.2f} GiB of the GPU",
            flush=True,
        )
        if args.out:
            with args.out.open("a") as file:
                print(json.dumps(result), file=file)
    if len(results) == 2:
        own, peer = sorted(results, key=lambda each: SYSTEMS.index(each["system"]))
        same = np.mean(np.equal(own["first_tokens"], peer["first_tokens"]))
        ratio = own["tokens_per_second"] / peer["tokens_per_second"]
        print(f"overspill is {ratio:.2f} times as fast, and {same:.0%} of the first tokens agree")
    print(f"{time.perf_counter() - began:.0f} s in all")


if __name__ == "__main__":
    main()
