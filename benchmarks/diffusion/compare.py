"""Flux beside diffusers' own offloading, and Wan from RAM and from disk beside Wan resident.

A Flux row makes one image of 1,024 x 1,024 with the whole pipeline. A Wan row is one pass of the
transformer, over 81 frames of 480 x 832. The weights are random, and in bf16.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common.forking import fork_after_importing

ROWS = "flux", "flux-diffusers", "flux-resident", "wan-resident", "wan-ram", "wan-disk"
GIB = 2**30


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--gpu", default="8GiB", help="overspill's budget for weights")
    parser.add_argument("--disk-ram", default="2GiB", help="the RAM budget of wan-disk")
    parser.add_argument("--steps", type=int, default=4, help="of denoising in Flux, at least 2")
    parser.add_argument("--images", type=int, default=2, help="that are timed")
    parser.add_argument("--passes", type=int, default=2, help="of Wan that are timed")
    parser.add_argument("--levels", nargs="+", choices=["block", "leaf"], default=["block", "leaf"])
    parser.add_argument("--memory", type=Path, default="/dev/shm", help="a folder in RAM")
    parser.add_argument("--disk", type=Path, default=".", help="a folder on the drive to measure")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to append the results to")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to check this program")
    return parser.parse_args()


def write(model: str, folder: Path, is_tiny: bool) -> None:
    from . import weights

    began = time.perf_counter()
    getattr(weights, f"write_{model}")(folder, is_tiny)
    seconds = time.perf_counter() - began
    print(f"Wrote {weight_bytes(folder) / GIB:.1f} GiB to {folder} in {seconds:.0f} s", flush=True)


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def measure(row: str, folder: Path, options: argparse.Namespace, results: Any) -> None:
    from . import systems

    for result in getattr(systems, row.replace("-", "_"))(folder, options):
        result = {"row": row, "weight_bytes": weight_bytes(folder), **result}
        print(describe(result), flush=True)
        results.put(result)
        if options.out:
            with options.out.open("a") as file:
                print(json.dumps(result), file=file)


def name_of(result: dict[str, Any]) -> str:
    return result["row"] + (f" by {result['level']}" if "level" in result else "")


def describe(result: dict[str, Any]) -> str:
    seconds, host = result["seconds"], result["host_bytes"]
    parts = [f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"]
    if "step_seconds" in result:
        parts.append(f"{statistics.median(result['step_seconds']):.3f} s a step")
    parts += [
        f"GPU {result['gpu_bytes'] / GIB:.1f} GiB",
        f"host {host / GIB:.1f} GiB ({host / result['weight_bytes']:.2f} of the weights)",
        f"read {result['disk_read_bytes'] / GIB:.1f} GiB",
        f"loading {result['load_seconds']:.0f} s",
        f"warming up {result['warm_seconds']:.0f} s",
    ]
    return "\n".join(filter(None, [f"{name_of(result)}: {', '.join(parts)}", result["report"]]))


def compare(results: list[dict[str, Any]]) -> None:
    """Each of overspill's rows with each peer that ran the same model."""
    for own in (each for each in results if each["report"]):
        model = own["row"].partition("-")[0]
        for peer in (r for r in results if r["row"].startswith(model) and not r["report"]):
            ratios = [
                f"{statistics.median(peer[key]) / statistics.median(own[key]):.2f} times {what}"
                for key, what in (("seconds", "the speed"), ("step_seconds", "for a step"))
                if key in own
            ]
            apart = max(abs(a - b) for a, b in zip(own["sample"], peer["sample"], strict=True))
            span = max(own["sample"]) - min(own["sample"])
            print(
                f"{name_of(own)} against {name_of(peer)}: {', '.join(ratios)}. Sampled outputs "
                f"differ by at most {apart:.3g}, and span {span:.3g}."
            )


def start(target: Any, *args: Any) -> multiprocessing.Process:
    process = multiprocessing.Process(target=target, args=args)
    process.start()
    return process


def run_rows(model: str, options: argparse.Namespace) -> tuple[list[dict[str, Any]], bool]:
    """With whether all went well. The copy on the drive is written while other rows run."""
    rows = [row for row in ROWS if row in options.rows and row.startswith(model)]
    queue, results, processes = multiprocessing.SimpleQueue(), [], []
    folders = {
        is_on_disk: Path(tempfile.mkdtemp(dir=options.disk if is_on_disk else options.memory))
        for is_on_disk in {row.endswith("disk") for row in rows}
    }
    try:
        writers = {key: start(write, model, each, options.tiny) for key, each in folders.items()}
        for row in rows:
            writers[is_on_disk := row.endswith("disk")].join()
            processes.append(start(measure, row, folders[is_on_disk], options, queue))
            processes[-1].join()
            while not queue.empty():
                results.append(queue.get())
    finally:
        for folder in folders.values():
            shutil.rmtree(folder)
    return results, not any(process.exitcode for process in processes)


def main() -> None:
    options, began, has_failed = parse(), time.perf_counter(), False
    fork_after_importing(f"{__package__}.weights", f"{__package__}.systems")
    for model in dict.fromkeys(row.partition("-")[0] for row in options.rows):
        results, went_well = run_rows(model, options)
        compare(results)
        print(f"Done with {model} at {time.perf_counter() - began:.0f} s", flush=True)
        has_failed |= not went_well
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
