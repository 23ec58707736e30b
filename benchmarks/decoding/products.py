"""How fast each encoding's kernel reads a matrix that is too large for the processor's cache.

It multiplies by one vector, as decoding does, in turn with ggml's kernel and with a plain read of
the same bytes. Each figure is the best of its runs, in GB/s of stored bytes. In brackets is our
share of it. With --gpu it times the GPU's kernels instead.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch

from overspill._native import DType, Encoding, MatrixForm, ParameterSpec
from overspill._pool import Handle, choose_pool, open_pool
from overspill._torch.interop import DTYPES

from . import gpu_products
from .ggml import TYPES, Ggml

# It has the same values in another order, so that rate is the one to compare with.
_PEERS = {"MXFP4_PAIRS": "MXFP4"}
# The commonest of each scaled format.
_SCALINGS = {
    "NF4": (1, 64, DType.FLOAT32, DType.BFLOAT16, True),
    "FP4": (1, 64, DType.FLOAT32, DType.BFLOAT16, False),
    "FP8": (128, 128, DType.FLOAT32, DType.FLOAT32, False),
    "INT4": (1, 128, DType.BFLOAT16, DType.BFLOAT16, False),
    "NVFP4": (1, 16, DType.BFLOAT16, DType.BFLOAT16, False),
}


def best_rates(size: int, runs: int, *works: Callable[[], object]) -> list[float]:
    # A single thread's own clock leaves out what other processes take.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    least = [float("inf")] * len(works)
    for _ in range(runs):
        for index, work in enumerate(works):
            start = clock()
            work()
            least[index] = min(least[index], clock() - start)
    return [size / seconds / 1e9 for seconds in least]


def random_matrix(form: MatrixForm) -> torch.Tensor:
    """Bytes that make no scale subnormal or infinite, wherever an encoding keeps it."""
    pattern = torch.randint(0x30, 0x3C, (2**20 + 1,), dtype=torch.uint8)
    return pattern.repeat(form.bytes // len(pattern) + 1)[: form.bytes]


def multiply(
    handle: Handle, form: MatrixForm, matrix: torch.Tensor, vector: torch.Tensor
) -> torch.Tensor:
    outputs = vector.new_empty(form.rows)
    handle.multiply_vectors(
        form, matrix.data_ptr(), 1, vector.data_ptr(), outputs.data_ptr(), DTYPES[vector.dtype], 0
    )
    return outputs


def measure(name: str, handle: Handle, ggml: Ggml | None, settings: argparse.Namespace) -> str:
    layout = settings.columns, (1, 1), [_SCALINGS.get(name)]
    rows = settings.mebibytes * 2**20 // MatrixForm([(name, 128)], *layout).bytes * 128
    form = MatrixForm([(name, rows)], *layout)
    matrix, vector = (
        random_matrix(form),
        torch.randn(form.columns).to(getattr(torch, settings.dtype)),
    )
    ours = functools.partial(multiply, handle, form, matrix, vector)
    rates = functools.partial(best_rates, form.bytes, settings.runs)
    own, read = rates(ours, matrix.view(torch.float32).sum)
    theirs = []
    peer = _PEERS.get(name, name)
    for run in (
        ggml.products(peer, matrix.view(rows, -1), vector.float(), settings.threads)
        if ggml and peer in TYPES
        else ()
    ):
        error = (run() - (expected := ours())).double().norm() / expected.double().norm()
        if peer == name and not error < 0.05:
            raise SystemExit(f"ggml's product in {name} differs from ours by {error:.0%}")
        again, rate = rates(ours, run)
        own = max(own, again)
        theirs.append(rate)
    others = [*(*theirs, 0, 0)[:2], read]
    cells = [f"{rate:.1f} ({own / rate:.0%})" if rate else "" for rate in others]
    return f"| {' | '.join([name, f'{own:.1f}', *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encodings", nargs="*", default=[each.name for each in Encoding.all()])
    parser.add_argument("--ggml", type=Path, help="the folder that has libggml-cpu.so")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--columns", type=int, default=4096)
    parser.add_argument("--mebibytes", type=int, default=512)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--gpu", action="store_true")
    settings = parser.parse_args()
    if settings.gpu:
        gpu_products.print_table()
        return
    torch.set_num_threads(settings.threads)
    pool = open_pool(choose_pool(), torch.device("cpu"))
    handle = Handle(pool, [ParameterSpec("nothing", 1, DType.FLOAT32, [], True)])
    ggml = settings.ggml and Ggml(settings.ggml)
    print("| Encoding | overspill | ggml, as stored | ggml, repacked | Plain read |")
    print("|---|---|---|---|---|")
    for name in settings.encodings:
        print(measure(name, handle, ggml, settings), flush=True)


if __name__ == "__main__":
    main()
