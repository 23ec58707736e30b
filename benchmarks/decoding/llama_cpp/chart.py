"""Draws the README's chart from the results that compare.py adds to a file with --out."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from ...training.chart import OURS, PEER
from .job import GIB, Result
from .summary import best_of, rounded
from .worker import SYSTEMS

_NAMES = {
    "qwen3-30b-q4k": "Qwen3-30B-A3B in Q4_K",
    "qwen3-30b-bf16": "Qwen3-30B-A3B in bf16, {layers} layers",
    "gpt-oss-120b": "gpt-oss-120b in MXFP4, {layers} layers",
    "llama-8b": "Llama 8B in bf16",
    "llama-1b": "Llama 1B in bf16",
}
_WORKS = {"one": "one sequence", "batch": "batch {}", "prompt": "a prompt of {:,}"}


def pairs_of(results: list[Result], works: list[str]) -> list[list[Result]]:
    """Both systems' results, from the last command that ran both on each model and work."""
    latest = {}
    for command in dict.fromkeys(each["began"] for each in results):
        own = [each for each in results if each["began"] == command]
        for work in works:
            if all(pair := [best_of(own, system, work) for system in SYSTEMS]):
                latest[label_of(pair[0])] = pair
    return list(latest.values())


def label_of(result: Result) -> str:
    model = _NAMES.get(result["model"], result["model"]).format(layers=result["layers"])
    sizes = {"GiB of GPU": result["gpu_budget_bytes"], "GiB of RAM": result["cap_bytes"]}
    parts = [f"{size / GIB:.3g} {unit}" for unit, size in sizes.items() if size]
    work = _WORKS[result["work"]].format(result["tokens_per_step"])
    return f"{model}\n{', '.join([*parts, work])}"


def draw(axes: Any, pairs: list[list[Result]]) -> None:
    for index, (system, colour) in enumerate(zip(SYSTEMS, (OURS, PEER), strict=True)):
        speeds = [pair[index]["tokens_per_second"] for pair in pairs]
        rows = [row - 0.19 + 0.38 * index for row in range(len(pairs))]
        bars = axes.barh(rows, speeds, color=colour, height=0.36, label=system)
        axes.bar_label(bars, list(map(rounded, speeds)), padding=3)
    axes.set_yticks(range(len(pairs)), [label_of(own) for own, _ in pairs])
    axes.tick_params(left=False)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--work", nargs="+", choices=_WORKS, default=["one", "batch"])
    args = parser.parse_args()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    if not (pairs := pairs_of(results, args.work)):
        raise SystemExit(f"{args.results} has no command that ran both systems on that work")
    figure, axes = plt.subplots(figsize=(8, 1.1 + 0.6 * len(pairs)), layout="constrained")
    draw(axes, pairs)
    first = pairs[0][0]
    machine = f"{first['cores']} cores"
    if first["device"]:
        machine = f"one {first['device'].removeprefix('NVIDIA ').split()[0]} and {machine}"
    weights = "random weights, " * all(own["random_weights"] for own, _ in pairs)
    axes.set_xlabel(f"Tokens a second: {weights}{machine}")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
