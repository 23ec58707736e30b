"""Streams a forward pass from RAM to the GPU, by hand and by overspill, from one token upwards.

The layers are a 3B Llama's without rotary positions, in bf16 with random weights. Every system but
the resident floor holds four layers' worth on the GPU, and must give the floor's bits.

    python -m benchmarks.transfers.prefetch_sweep run RESULTS.jsonl
    python -m benchmarks.transfers.prefetch_sweep show RESULTS.jsonl [--chart FILE.png]
"""

import argparse
import copy
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import overspill

LAYERS = 12
KEPT = (0, 6)  # Two layers stay on the GPU, and the rest pass through two buffers.
BATCHES = [(1, 1), (1, 256), (1, 1024), (1, 4096), (2, 4096), (4, 4096), (8, 4096)]
HEAD = 128
SYSTEMS = {  # The label and colour of each.
    "resident": ("All on the GPU", "#222222"),
    "overspill": ("overspill", "#1f6fb2"),
    "by_hand": ("By hand", "#2a9d6f"),
    "late": ("Prefetching too late", "#e08a1e"),
    "pageable": ("From pageable memory", "#d1352b"),
}
Forward = Callable[[torch.Tensor], torch.Tensor]


def decoder_layer(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    query, key, value, out, gate, up, down = weights
    normed = functional.rms_norm(x, x.shape[-1:])
    heads = (
        functional.linear(normed, weight).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        for weight in (query, key, value)
    )
    attended = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    x = x + functional.linear(attended.transpose(1, 2).flatten(2), out)
    normed = functional.rms_norm(x, x.shape[-1:])
    gated = functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up)
    return x + functional.linear(gated, down)


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        narrow, wide = width // 3, width * 8 // 3
        shapes = [(rows, width) for rows in (width, narrow, narrow, width, wide, wide)]
        for index, shape in enumerate([*shapes, (width, wide)]):
            values = 0.02 * torch.randn(shape, dtype=torch.bfloat16)
            self.register_parameter(f"weight{index}", nn.Parameter(values, requires_grad=False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return decoder_layer(x, list(self.parameters()))


def by_hand(model: nn.Sequential, on_host: dict[int, torch.Tensor], late: bool = False) -> Forward:
    """`on_host` has the weights of each layer that is streamed, end to end."""
    like = list(model[0].parameters())
    streams = torch.get_device_module(like[0].device)
    compute, copies = streams.current_stream(), streams.Stream()
    order = list(on_host)
    buffers = [torch.empty_like(on_host[order[0]], device=like[0].device) for _ in range(2)]
    views = [
        [
            part.view_as(w)
            for part, w in zip(each.split([w.numel() for w in like]), like, strict=True)
        ]
        for each in buffers
    ]

    def prefetch(turn: int) -> None:
        if turn < len(order):
            copies.wait_stream(compute)  # Which may still be reading that buffer.
            with streams.stream(copies):
                buffers[turn % 2].copy_(on_host[order[turn]], non_blocking=True)

    def forward(x: torch.Tensor) -> torch.Tensor:
        prefetch(0)
        for index, layer in enumerate(model):
            if index not in on_host:
                x = layer(x)
                continue
            turn = order.index(index)
            compute.wait_stream(copies)
            if not late:
                prefetch(turn + 1)
            x = decoder_layer(x, views[turn % 2])
            if late:
                prefetch(turn + 1)
        return x

    return forward


def make_systems(width: int, device: str) -> tuple[dict[str, Forward], int]:
    """Also returns the bytes of a layer."""
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Sequential(*(Layer(width) for _ in range(LAYERS)))
    pageable = {
        index: nn.utils.parameters_to_vector(layer.parameters()).cpu()
        for index, layer in enumerate(model)
        if index not in KEPT
    }
    pinned = {i: w.pin_memory() if device == "cuda" else w for i, w in pageable.items()}
    layer_bytes = pageable[1].nbytes
    budget = {"gpu" if device == "cuda" else "ram": 4 * layer_bytes}
    systems = {
        "resident": model,
        "overspill": overspill.offload(
            copy.deepcopy(model), device=device, blocks=[Layer], **budget
        ),
        "by_hand": by_hand(model, pinned),
        "late": by_hand(model, pinned, late=True),
        "pageable": by_hand(model, pageable),
    }
    return systems, layer_bytes


@torch.no_grad()
def run(results: Path, width: int, batches: list[tuple[int, int]], device: str) -> None:
    systems, layer_bytes = make_systems(width, device)
    synchronize = torch.get_device_module(device).synchronize
    results.write_text("")
    unequal = []
    for rows, length in batches:
        x = torch.randn(rows, length, width, dtype=torch.bfloat16, device=device)
        expected = systems["resident"](x)
        for name, forward in systems.items():
            # Nothing waits between the passes, so each system overlaps them as far as it can.
            passes = 2 if name == "pageable" else 4
            outputs = [] if name == "pageable" and length > 1 else [forward(x)]
            synchronize()
            start = time.perf_counter()
            for _ in range(passes):
                last = forward(x)
            synchronize()
            result = {
                "system": name,
                "rows": rows,
                "length": length,
                "seconds": (time.perf_counter() - start) / passes,
                "equal": all(torch.equal(each, expected) for each in [*outputs, last]),
                "streamed_bytes": streamed_bytes(name, forward, layer_bytes),
                "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
                "torch": torch.__version__,
            }
            with results.open("a") as file:
                print(json.dumps(result), file=file)
            if not result["equal"]:
                unequal.append(f"{name} at {rows} x {length}")
    show(results)
    if unequal:
        raise SystemExit(f"outputs differ from the floor's: {', '.join(unequal)}")


def streamed_bytes(name: str, system: Any, layer_bytes: int) -> int:
    if name != "overspill":
        return 0 if name == "resident" else (LAYERS - len(KEPT)) * layer_bytes
    report = overspill.report(system)
    homes = report.placement_bytes["weights"]
    return homes["disk"] + (0 if report.features["device"] == "cpu" else homes["ram"])


def show(path: Path, chart: Path | None = None) -> None:
    results = [json.loads(line) for line in path.read_text().splitlines()]
    seconds = {(each["rows"], each["length"], each["system"]): each["seconds"] for each in results}
    batches = sorted(
        {key[:2] for key in seconds if key[2] == "pageable"}, key=lambda b: b[0] * b[1]
    )
    print("| Batch | " + " | ".join(label for label, _ in SYSTEMS.values()) + " |")
    print("|---" * (1 + len(SYSTEMS)) + "|")
    for rows, length in batches:
        cells = (f"{seconds[rows, length, name] * 1000:.1f}" for name in SYSTEMS)
        print(f"| {rows} x {length:,} | " + " | ".join(cells) + " |")
    streamed = {each["system"]: each["streamed_bytes"] / 1e9 for each in results}
    agree = "equals" if all(each["equal"] for each in results) else "DOES NOT equal"
    print(
        f"\nMilliseconds a pass on one {results[0]['device']}. A pass streams "
        f"{streamed['by_hand']:.2f} GB by hand, and {streamed['overspill']:.2f} GB by overspill. "
        f"The output always {agree} the resident model's, bit for bit."
    )
    if chart:
        draw(seconds, batches, results[0]["device"], chart)


def draw(seconds: dict[Any, float], batches: list[Any], device: str, chart: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, (label, colour) in SYSTEMS.items():
        shares = [100 * seconds[r, n, "resident"] / seconds[r, n, name] for r, n in batches]
        style = {"linestyle": ":"} if name == "resident" else {"marker": "o"}
        axes.plot([f"{r} x {n:,}" for r, n in batches], shares, color=colour, label=label, **style)
    axes.set(xlabel=f"Batch, on one {device}", ylabel="Percent of the resident model's speed")
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center left")
    figure.savefig(chart, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("run", "show"))
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="tiny, and on the CPU")
    args = parser.parse_args()
    if args.action == "show":
        show(args.results, args.chart)
    elif args.rehearse:
        run(args.results, 384, [(1, 1), (2, 8)], "cpu")
    else:
        run(args.results, 3072, BATCHES, "cuda")


if __name__ == "__main__":
    main()
