"""Which of a file's tensors llama.cpp is to keep on the GPU."""

import math
import re
from pathlib import Path
from typing import NamedTuple

import gguf

from ...common.shapes import EMBEDDING
from .job import Work

# Each with the flags that do the same in llama.cpp's programs.
METHODS = {
    "cache": "--cpu-moe --moe-cache-mib",
    "ffn": "--override-tensor, for as few feed-forward matrices as possible",
    "layers": "--n-gpu-layers",
}
_FEED_FORWARD = re.compile(r"blk\.\d+\.ffn_(gate|up|down)(_exps)?\.weight")
_LIBRARY_BYTES = 2**27  # cuBLAS and the kernels, once they have been loaded.


class Placement(NamedTuple):
    gpu_layers: int
    on_host: tuple[str, ...] = ()
    has_cache: bool = False


class Layout:
    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self.bytes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
        self.shapes = {tensor.name: tensor.shape.tolist() for tensor in reader.tensors}
        self.feed_forward = [name for name in self.bytes if _FEED_FORWARD.fullmatch(name)]
        self.has_experts = "_exps" in self.feed_forward[0]
        self.layers = len({name.split(".")[1] for name in self.feed_forward})
        # The embedding stays on the host. If it is also the head, the GPU gets a copy.
        self.gpu_bytes = sum(self.bytes.values())
        self.gpu_bytes -= self.bytes[EMBEDDING] * ("output.weight" in self.bytes)

    def place(self, method: str, work: Work, room_bytes: int) -> Placement:
        if method == "cache":
            return Placement(-1, tuple(self.feed_forward), has_cache=True)
        excess = self.gpu_bytes + self._working_bytes(work) - room_bytes
        if method == "layers":
            layer_bytes = sum(n for name, n in self.bytes.items() if name.startswith("blk.0."))
            return Placement(max(self.layers + 1 - math.ceil(excess / layer_bytes), 0))
        on_host = []
        for name in self.feed_forward:
            if excess > 0:
                on_host.append(name)
                excess -= self.bytes[name]
        return Placement(-1, tuple(on_host))

    def _working_bytes(self, work: Work) -> int:
        """An estimate, on the low side, so that any error is in llama.cpp's favour."""
        if work.name != "prompt":
            return _LIBRARY_BYTES
        hidden, inner, *_ = self.shapes[self.feed_forward[0].replace("down", "up")]
        keys = self.shapes["blk.0.attn_k.weight"][1]
        per_token = 2 * 2 * keys * self.layers + 4 * (3 * inner + 2 * hidden)
        streamed = self.bytes[self.feed_forward[0]]
        return _LIBRARY_BYTES + streamed + work.tokens_per_step * per_token
