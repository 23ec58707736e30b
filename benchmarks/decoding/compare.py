"""Decodes greedily at 16 bits in several systems, each in a process of its own, from a cold start.

    python -m benchmarks.decoding.compare 8B overspill accelerate:tokens=5 --gpu 8 --ram 24
    python -m benchmarks.decoding.compare 1B overspill accelerate --ram 1/2
    python -m benchmarks.decoding.compare OLMoE:num_hidden_layers=6 overspill --gpu 2 --ram 1/3

The model is a folder, a name on the hub, or a shape for random weights: tiny, 1B, 3B, 8B, 16B or
OLMoE. After a colon, a shape takes changes to its config.

A system is overspill, accelerate or plain, which is transformers with no budget and the reference
for logits. After a colon it takes its own tokens. cuDNN's attention is off for all, as in
`overspill generate`, unless a system is given cudnn=1.

Where the model exceeds the budgets, each system runs under the same cap on memory, page cache
included: the RAM budget plus an allowance for the runtime. What a system does not need of the
allowance, it has as cache. With a GPU the libraries are imported once, outside the cap.
"""

import argparse
import contextlib
import dataclasses
import fractions
import json
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common import drive, gpu_memory, memory_cap
from ..common.forking import fork_after_importing
from . import limits, summary
from .job import Job, Model
from .summary import GIB, Result

SYSTEMS = ("plain", "overspill", "accelerate")


def split_settings(text: str) -> tuple[str, dict[str, int]]:
    name, _, rest = text.partition(":")
    pairs = (item.split("=") for item in rest.split(",") if item)
    return name, {key: int(value) for key, value in pairs}


def own_path(args: argparse.Namespace) -> Path:
    name = "".join(c if c.isalnum() or c in "._" else "-" for c in args.model)
    return args.models / name


def prepare(args: argparse.Namespace) -> tuple[Model, dict[str, Any] | None]:
    from . import models

    model = models.prepare(*split_settings(args.model), own_path(args))
    return model, limits.link() if args.gpu else None


def decode(name: str, job: Job, settings: dict[str, int]) -> Result:
    if job.cap:
        job.cap.join()

    from . import systems

    return getattr(systems, name)(job, **settings)


def _call(to: str, function: Callable[..., Any], *arguments: Any) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    Path(to).write_bytes(pickle.dumps(function(*arguments)))


def in_process(function: Callable[..., Any], *arguments: Any, gpu: bool = False) -> tuple[Any, int]:
    """The function's result, or None if it failed, and its peak GPU memory by the driver."""
    meter, peak = gpu_memory.Meter(gpu), 0
    with tempfile.NamedTemporaryFile("rb") as file:
        child = multiprocessing.Process(target=_call, args=(file.name, function, *arguments))
        child.start()
        try:
            while child.is_alive():
                peak = max(peak, meter.used_bytes())
                child.join(0.02 if gpu else None)
        finally:
            child.join()
        pickled = file.read()
    if child.exitcode < 0:
        print(f"ended by signal {-child.exitcode}; 9 may mean too small an allowance", flush=True)
    return pickle.loads(pickled) if pickled else None, peak


def measure(system: str, job: Job, args: argparse.Namespace, cgroup: Path | None) -> Result | None:
    name, settings = split_settings(system)
    files = job.model.files()
    spills = name != "plain" and job.model.total_bytes > job.gpu_bytes + job.ram_bytes
    with contextlib.ExitStack() as stack:
        cap = None
        if spills and cgroup:
            limit = job.ram_bytes + int(args.allowance * GIB)
            cap = stack.enter_context(memory_cap.new_cap(cgroup, limit))
        job = dataclasses.replace(
            job,
            tokens=settings.pop("tokens", job.tokens),
            cudnn_attention=bool(settings.pop("cudnn", 0)),
            cap=cap,
            scratch=Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.models))),
        )
        memory_cap.evict(files)
        rates = [drive.sustained_read_rate(files)] if spills else []
        began = time.perf_counter()
        result, gpu_bytes = in_process(decode, name, job, settings, gpu=bool(args.gpu))
        if result is None:
            return None
        result["wall_seconds"] = time.perf_counter() - began
        rates += [drive.sustained_read_rate(files)] if spills else []
    return result | {
        "system": system,
        "name": name,
        "model": vars(job.model) | {"folder": args.model},
        "budget_bytes": {"gpu": job.gpu_bytes, "ram": job.ram_bytes},
        "cap_bytes": cap and cap.limit_bytes,
        "gpu_bytes": gpu_bytes,
        "cores": len(os.sched_getaffinity(0)),
        "disk_rates": rates,
    }


def compare(args: argparse.Namespace, cgroup: Path | None, scratch: Path) -> None:
    began = time.perf_counter()
    prepared, _ = in_process(prepare, args)
    if prepared is None:
        raise SystemExit(f"could not prepare {args.model}")
    model, link = prepared
    gpu, ram = (
        int(fractions.Fraction(size) * (model.total_bytes if "/" in size else GIB))
        for size in (args.gpu or "0", args.ram)
    )
    logits = scratch / "logits.pt" if "plain" in args.names else None
    job = Job(model, args.tokens, gpu, ram, None, scratch, logits)
    print(
        f"{args.model}: {model.total_bytes / GIB:.2f} GiB of "
        f"{'random' if model.random_weights else 'pretrained'} weights, ready in "
        f"{time.perf_counter() - began:.0f} s. "
        f"Budgets: GPU {gpu / GIB:.2f} GiB, RAM {ram / GIB:.2f}. "
        + (f"Allowance: {args.allowance} GiB." if cgroup else "No cap.")
        + (f" Link: {link['rate'] / 1e9:.1f} GB/s." if link else ""),
        flush=True,
    )
    results: list[Result] = []
    failed = []
    for system in sorted(args.systems, key=lambda system: not system.startswith("plain")):
        result = measure(system, job, args, cgroup)
        if result is None:
            failed.append(system)
            continue
        result["link"] = link
        result |= summary.assess(job, result, results)
        results.append(result)
        if args.out:
            with args.out.open("a") as file:
                print(json.dumps(result), file=file)
        print(summary.describe(result), flush=True)
    for line in summary.compare_speeds(results):
        print(line)
    if failed:
        raise SystemExit(f"failed: {' '.join(failed)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("systems", nargs="*", help="with none, the model is only prepared")
    parser.add_argument("--ram", required=True, help="GiB, or a share of the model such as 1/3")
    parser.add_argument("--gpu", help="likewise. Without it, the CPU computes")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--allowance", type=float, help="GiB: 0.5, or 2 with a GPU")
    parser.add_argument("--no-cap", action="store_true", help="peers then have all the page cache")
    parser.add_argument(
        "--models", type=Path, default=Path("build/models"), help="keeps random weights"
    )
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    args.names = []
    for name, settings in map(split_settings, args.systems):
        if name not in SYSTEMS:
            parser.error(f"{name} is not one of {', '.join(SYSTEMS)}")
        if settings.get("tokens", args.tokens) < 2:
            parser.error("timing starts at the first token, so it takes at least 2")
        args.names.append(name)
    if args.allowance is None:
        args.allowance = 2.0 if args.gpu else 0.5
    return args


def main() -> None:
    args = parse_arguments()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    args.models.mkdir(parents=True, exist_ok=True)
    if args.gpu:
        fork_after_importing("transformers.models.llama.modeling_llama")
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        multiprocessing.set_start_method("spawn")
    with contextlib.ExitStack() as stack:
        cgroup = None
        if not args.no_cap:
            try:
                cgroup = stack.enter_context(memory_cap.parent_cgroup())
                with memory_cap.new_cap(cgroup, GIB):
                    pass
            except OSError as error:
                raise SystemExit(
                    f"cannot make a cgroup: {error}. {memory_cap.ADVICE}, or --no-cap"
                ) from None
        compare(args, cgroup, Path(stack.enter_context(tempfile.TemporaryDirectory())))


if __name__ == "__main__":
    main()
