"""Trains one workload in several systems, each in a process of its own, and compares them.

A system is floor, pytorch, zero2 or overspill, the last with any budgets, and loss=chunked:
    python benchmarks/train_gpu.py 3B floor zero2 overspill:gpu=4GiB,ram=auto
"""

import argparse
import contextlib
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

GIB = 2**30
WARM_UP_STEPS = 2


def measure(args: argparse.Namespace) -> dict[str, Any]:
    import torch

    from systems import SYSTEMS
    from workloads import make_batch, make_model

    name, _, settings = args.systems[0].partition(":")
    model = make_model(args.model)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    tokens = make_batch(args.batch, args.seq)
    system = SYSTEMS[name](model, **dict(item.split("=") for item in settings.split(",") if item))
    torch.cuda.empty_cache()

    def run(steps: int) -> tuple[list[Any], list[float], Any]:
        """Steps are not drained in between. The last one's time includes all deferred work."""
        results, ends = [], [time.perf_counter()]
        for _ in range(steps):
            loss, norm = system.step(tokens)
            results.append((loss.item(), float(norm)))
            ends.append(time.perf_counter())
        report = system.finish()
        torch.cuda.synchronize()
        ends[-1] = time.perf_counter()
        return results, [end - start for start, end in itertools.pairwise(ends)], report

    warm_up, _, _ = run(WARM_UP_STEPS)
    with contextlib.ExitStack() as stack:
        if args.trace and name == "overspill":
            import overspill

            stack.enter_context(overspill.trace(model, args.trace))
        timed, seconds, report = run(args.steps)
    return {
        "system": args.systems[0],
        "parameters": parameters,
        "seconds": seconds,
        "losses": [loss for loss, _ in warm_up + timed],
        "norms": [norm for _, norm in warm_up + timed],
        "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "report": report,
    }


def measure_in_process(system: str, args: argparse.Namespace) -> dict[str, Any] | None:
    """GPU memory is the driver's figure, since PyTorch's counters miss what others allocate."""
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = peak = pynvml.nvmlDeviceGetMemoryInfo(card).used
    with tempfile.NamedTemporaryFile("r") as result:
        command = [sys.executable, __file__, args.model, system, f"--result={result.name}"]
        command += [f"--{key}={getattr(args, key)}" for key in ("batch", "seq", "steps", "trace")]
        with subprocess.Popen(command, stdout=sys.stderr) as child:
            while child.poll() is None:
                peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(card).used)
                time.sleep(0.02)
        text = result.read()
    return json.loads(text) | {"gpu_bytes": peak - idle} if text else None


def describe(result: dict[str, Any]) -> str:
    seconds, host = result["seconds"], result["host_bytes"]
    # With a deferred update the first step has none to wait for and the last has two.
    steady = seconds[1:-1] or seconds
    return (
        f"{result['system']}\n"
        f"  seconds a step: mean {statistics.mean(seconds):.3f} with all deferred work; steady "
        f"median {statistics.median(steady):.3f} ({min(steady):.3f} to {max(steady):.3f})\n"
        f"  GPU {result['gpu_bytes'] / GIB:.1f} GiB; host {host / GIB:.1f} GiB "
        f"({host / result['parameters']:.1f} bytes a parameter)\n"
        f"  losses {' '.join(f'{loss:.4f}' for loss in result['losses'])}\n"
        f"  norms {' '.join(f'{norm:.2f}' for norm in result['norms'])}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="tiny, 1B, 3B or 8B")
    parser.add_argument("systems", nargs="+")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10, help="timed steps, after two to warm up")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    parser.add_argument("--trace", default="", help="where to write overspill's timeline")
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.result:
        args.result.write_text(json.dumps(measure(args)))
        return

    failed = []
    for system in args.systems:
        result = measure_in_process(system, args)
        if result is None:
            failed.append(system)
            continue
        print(describe(result), flush=True)
        if args.out:
            with args.out.open("a") as file:
                print(json.dumps(result | {"model": args.model}), file=file)
    if failed:
        raise SystemExit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
