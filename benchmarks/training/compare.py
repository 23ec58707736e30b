"""Trains one workload in several systems, each in a process of its own, and compares them.

    python -m benchmarks.training.compare 3B floor zero2 overspill:total=zero2,loss=chunked

A system is floor, pytorch, overspill, zero2, zero3, reflow, infinity or fsdp2. After a colon it
takes its own accum, loss, steps and warm_up. overspill also takes its budgets, moments=int8,
installed=FOLDER for another version of it, and total: GiB of GPU memory for the whole process, or
the name of an earlier system to match.
"""

import argparse
import contextlib
import gc
import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ..common import drive
from ..common.forking import fork_after_importing

GIB = 2**30
_OVERRIDES = ("accum", "loss", "steps", "warm_up")


def measure(name: str, settings: dict[str, str], args: argparse.Namespace, to: str) -> None:
    import torch

    from ..common.workloads import Job
    from . import peers, systems

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    accum, loss, steps, warm_up = (settings.pop(key, getattr(args, key)) for key in _OVERRIDES)
    job = Job(
        args.model,
        args.batch,
        args.seq,
        int(accum),
        loss == "chunked",
        args.lora,
        args.clip,
        args.lr,
    )
    start = time.perf_counter()
    system = (getattr(systems, name, None) or getattr(peers, name))(job, **settings)
    batches = job.make_batches()
    torch.cuda.empty_cache()
    print(f"{name}: set up in {time.perf_counter() - start:.0f} s", flush=True)

    def run(count: int) -> tuple[list[Any], list[float], Any]:
        """Steps are not drained in between. The last one's time includes all deferred work."""
        results, ends = [], [time.perf_counter()]
        for _ in range(count):
            loss, norm = system.step(batches)
            results.append((loss.item(), float(norm)))
            ends.append(time.perf_counter())
            print(f"{name}: a step took {ends[-1] - ends[-2]:.2f} s", flush=True)
        report = system.finish()
        torch.cuda.synchronize()
        ends[-1] = time.perf_counter()
        return results, [end - start for start, end in itertools.pairwise(ends)], report

    first, first_seconds, first_report = run(int(warm_up))
    # A full collection takes Python almost half a second, and would land in one step.
    gc.collect()
    gc.freeze()
    before = drive.kernel_counters()
    with contextlib.ExitStack() as stack:
        if args.trace and system.traced is not None:
            import overspill

            stack.enter_context(overspill.trace(system.traced, args.trace))
        timed, seconds, report = run(int(steps))
    for field in ("moved_bytes", "stall_seconds") if system.traced is not None else ():
        report[field] = {key: n - first_report[field][key] for key, n in report[field].items()}
    result = {
        "job": vars(job),
        "warm_up_seconds": first_seconds,
        "seconds": seconds,
        "losses": [loss for loss, _ in first + timed],
        "norms": [norm for _, norm in first + timed],
        "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "disk_bytes": {key: n - before[key] for key, n in drive.kernel_counters().items()},
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "report": report,
    }
    Path(to).write_text(json.dumps(result))


def measure_in_process(name: str, settings: dict[str, str], args: argparse.Namespace) -> Any:
    """GPU memory is the driver's figure, since PyTorch's counters miss what others allocate."""
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = peak = pynvml.nvmlDeviceGetMemoryInfo(card).used
    with tempfile.NamedTemporaryFile("r") as result:
        child = multiprocessing.Process(target=measure, args=(name, settings, args, result.name))
        child.start()
        while child.is_alive():
            peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(card).used)
            time.sleep(0.02)
        text = result.read()
    return json.loads(text) | {"gpu_bytes": peak - idle} if text else None


def describe(result: dict[str, Any]) -> str:
    seconds, report = result["seconds"], result["report"] or {}
    # With a deferred update the first step has none to wait for and the last has two.
    steady = seconds[1:-1] or seconds

    def each_step(totals: dict[str, float], unit: float) -> str:
        return ", ".join(f"{key} {n / unit / len(seconds):.3f}" for key, n in totals.items() if n)

    lines = [
        f"seconds a step: mean {statistics.mean(seconds):.3f} with all deferred work; steady "
        f"median {statistics.median(steady):.3f} ({min(steady):.3f} to {max(steady):.3f})",
        f"GPU {result['gpu_bytes'] / GIB:.2f} GiB; host {result['host_bytes'] / GIB:.1f} GiB; "
        f"GB a step on disk, by the kernel's count: {each_step(result['disk_bytes'], 1e9) or 0}",
        "losses " + " ".join(f"{loss:.4f}" for loss in result["losses"]),
        "norms " + " ".join(f"{norm:.3g}" for norm in result["norms"]),
    ]
    if "moved_bytes" in report:
        lines += [
            "peak GiB: " + ", ".join(f"{k} {n / GIB:.1f}" for k, n in report["peak_bytes"].items()),
            *(
                f"{role} GiB: " + ", ".join(f"{k} {n / GIB:.1f}" for k, n in tiers.items())
                for role, tiers in report["placement_bytes"].items()
            ),
            "G a second: " + ", ".join(f"{k} {n / 1e9:.2f}" for k, n in report["rates"].items()),
            f"GB a step: {each_step(report['moved_bytes'], 1e9)}",
            f"stalls a step: {each_step(report['stall_seconds'], 1)}",
        ]
    return "\n  ".join([result["system"], *lines])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="tiny, 1B, 3B, 8B or 16B")
    parser.add_argument("systems", nargs="+")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step")
    parser.add_argument("--seq", type=int, default=2048)
    parser.add_argument("--accum", type=int, default=1, help="micro-batches to split them into")
    parser.add_argument("--loss", choices=("stock", "chunked"), default="stock")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK")
    parser.add_argument("--clip", type=float, default=1.0)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--warm-up", type=int, default=2, help="steps before those")
    parser.add_argument("--drive", metavar="FOLDER", help="measure this folder's drive too")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    parser.add_argument("--trace", help="where to write overspill's timeline")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    fork_after_importing("transformers.models.llama.modeling_llama")
    rates = drive.measure_rates(args.drive) if args.drive else None
    if rates:
        print(f"drive: reads {rates['read'] / 1e9:.2f} GB/s, writes {rates['write'] / 1e9:.2f}")

    gibibytes_used: dict[str, str] = {}
    failed = []
    for system in args.systems:
        name, _, text = system.partition(":")
        settings = dict(item.split("=") for item in text.split(",") if item)
        if "total" in settings:
            settings["total"] = gibibytes_used.get(settings["total"], settings["total"])
        result = measure_in_process(name, settings, args)
        if result is None:
            failed.append(system)
            continue
        gibibytes_used[name] = str(result["gpu_bytes"] / GIB)
        result |= {"system": system, "drive": rates}
        print(describe(result), flush=True)
        if args.out:
            with args.out.open("a") as file:
                print(json.dumps(result), file=file)
    if failed:
        raise SystemExit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
