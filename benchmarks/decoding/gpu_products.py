"""How long the GPU takes over products of the shapes that decoding has.

Launches are replayed from a CUDA graph, and go through more matrices than the GPU's cache holds.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from overspill._native import DType, Gpu, MatrixForm

# The encoding, rows, columns and vectors, and whether each vector has a matrix of its own.
_CASES = [
    *(
        (name, *shape, pairs, True)
        for name in ("Q4_K", "Q6_K", "BF16")
        for shape, pairs in (((1536, 2048), 8), ((2048, 768), 8), ((1536, 2048), 128))
    ),
    ("MXFP4", 5760, 2880, 4, True),
    ("MXFP4_PAIRS", 5760, 2880, 4, True),
    *((name, 4096, 2048, 1, False) for name in ("Q4_K", "Q8_0", "BF16")),
    ("Q4_K", 512, 2048, 1, False),
    ("Q4_K", 2048, 4096, 1, False),
    ("Q4_K", 4096, 2048, 16, False),
    ("Q6_K", 151936, 2048, 1, False),
    ("BF16", 1024, 4096, 1, False),
    ("BF16", 14336, 4096, 1, False),
    ("BF16", 4096, 14336, 1, False),
    ("BF16", 14336, 4096, 16, False),
    ("BF16", 128256, 4096, 1, False),
]
_ROUND_BYTES = 2**29


def microseconds(launches: Sequence[Callable[[], object]]) -> float:
    launches[0]()  # cuBLAS cannot start within a graph.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    times = []
    for _ in range(5):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return min(times) * 1000 / len(launches)


def measure(gpu: Gpu, name: str, rows: int, columns: int, vectors: int, are_pairs: bool) -> str:
    form = MatrixForm([(name, rows)], columns, (1, 1))
    matrices = vectors if are_pairs else 1
    shape = (min(_ROUND_BYTES // (matrices * form.bytes) + 1, 256), matrices, form.bytes)
    stored = torch.randint(0x30, 0x3C, shape, dtype=torch.uint8, device="cuda")
    tables = torch.tensor([[each.data_ptr() for each in part] for part in stored], device="cuda")
    inputs = torch.randn((vectors, columns), dtype=torch.bfloat16, device="cuda")
    outputs = inputs.new_empty((vectors, rows))

    def ours(table: torch.Tensor, matrix: torch.Tensor) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        rest = inputs.data_ptr(), outputs.data_ptr(), DType.BFLOAT16, stream
        if are_pairs:
            gpu.multiply_pairs(form, table.data_ptr(), 0, vectors, 1, *rest)
        else:
            gpu.multiply_dense(form, matrix.data_ptr(), 0, vectors, *rest)

    own = microseconds(
        [functools.partial(ours, *each) for each in zip(tables, stored, strict=True)]
    )
    peer = ""
    if name == "BF16" and not are_pairs:
        weights = stored.view(torch.bfloat16).view(-1, rows, columns)
        linear = torch.nn.functional.linear
        peer = f"{microseconds([functools.partial(linear, inputs, each) for each in weights]):.1f}"
    rate = matrices * form.bytes / own / 1e3
    cells = name, f"{rows} x {columns}", matrices, vectors, f"{own:.1f}", f"{rate:.0f}", peer
    return f"| {' | '.join(map(str, cells))} |"


def print_table() -> None:
    gpu = Gpu.open(torch.cuda.current_device())
    print("| Encoding | Shape | Matrices | Vectors | Microseconds | GB/s | cuBLAS, microseconds |")
    print("|---|---|---|---|---|---|---|")
    for case in _CASES:
        print(measure(gpu, *case), flush=True)
