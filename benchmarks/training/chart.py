"""Draws the README's chart from the results that compare.py adds to a file with --out."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

NAMES = {
    "floor": "No optimizer, all on the GPU",
    "overspill": "overspill",
    "zero2": "DeepSpeed ZeRO-2 offload",
    "zero3": "DeepSpeed ZeRO-3 offload",
    "reflow": "DeepSpeed Reflow",
    "infinity": "DeepSpeed ZeRO-Infinity",
    "fsdp2": "FSDP2 offload",
    "pytorch": "PyTorch, all on the GPU",
}
OURS, PEER, RESIDENT = "#1f6fb2", "#8a8f98", "#d5d8dc"


def tokens_of(result: dict[str, Any]) -> int:
    return result["job"]["rows"] * result["job"]["length"]


def steady_seconds(result: dict[str, Any]) -> float:
    """A deferred update shifts time from the first step to the last, so those are left out."""
    return statistics.median(result["seconds"][1:-1] or result["seconds"])


def draw_panel(axes: Any, results: list[dict[str, Any]]) -> None:
    speeds = [tokens_of(each) / steady_seconds(each) / 1000 for each in results]
    for row, (speed, result) in enumerate(
        sorted(zip(speeds, results, strict=True), key=lambda pair: pair[0])
    ):
        name, job = result["system"].partition(":")[0], result["job"]
        notes = ["chunked loss"] * job["chunked"] + ["accumulated"] * (job["accumulate"] > 1)
        colour = {"overspill": OURS, "floor": RESIDENT, "pytorch": RESIDENT}.get(name, PEER)
        bar = axes.barh(row, speed, color=colour, height=0.7)
        axes.bar_label(bar, [f"{speed:.1f}"], padding=3)
        axes.text(
            -0.01,
            row,
            ", ".join([NAMES[name], *notes]),
            ha="right",
            va="center",
            transform=axes.get_yaxis_transform(),
        )
    axes.set_title(f"{tokens_of(results[0]):,} tokens a step", loc="left", fontweight="bold")
    axes.set_yticks([])
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", default="3B")
    args = parser.parse_args()
    results = [json.loads(line) for line in args.results.read_text().splitlines()]
    results = [each for each in results if each["job"]["model"] == args.model]
    panels = [
        [r for r in results if tokens_of(r) == n] for n in sorted(set(map(tokens_of, results)))
    ]

    figure, axes = plt.subplots(
        len(panels),
        figsize=(8, 1.2 + 0.32 * len(results)),
        height_ratios=[len(panel) for panel in panels],
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    for (each,), panel in zip(axes, panels, strict=True):
        draw_panel(each, panel)
    card = results[0]["device"].removeprefix("NVIDIA ").split()[0]
    each.set_xlabel(f"Thousand tokens a second: {args.model} Llama, random weights, one {card}")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
