"""The names of a pack's files, and where things lie in them. See docs/formats.md."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import torch

PAGE_BYTES = 4096
MANIFEST_NAME = "overspill-pack.json"
SOURCE_NAME = "overspill-source.json"
UNFINISHED_NAME = ".overspill-unfinished"
WEIGHTS_FILE = re.compile(r"(model|pytorch_model|adapter_model)\b.*\.(safetensors|bin)")
WINDOWS = (1, 2, 4, 8, 16, 32)


def padded(count: int) -> int:
    return -(-count // PAGE_BYTES) * PAGE_BYTES


class PackFiles(NamedTuple):
    records: Path
    checksums: Path
    predictors: Path

    @staticmethod
    def of(folder: Path, tag: str) -> "PackFiles":
        """Each packing has its own tag, so it writes beside an earlier pack and not over it."""
        return PackFiles(*(folder / f"{kind}-{tag}.bin" for kind in PackFiles._fields))


@dataclasses.dataclass(frozen=True)
class LayerShape:
    """Of one feed-forward layer."""

    neurons: int
    width: int
    vectors: int
    dtype: torch.dtype
    predictor_dtype: torch.dtype  # Of its two matrices.

    @property
    def vector_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def record_bytes(self) -> int:
        return self.vectors * self.vector_bytes

    @property
    def stride_bytes(self) -> int:
        whole = padded(self.record_bytes)
        return whole if 4 * (whole - self.record_bytes) <= whole else self.record_bytes

    @property
    def records_bytes(self) -> int:
        return padded(self.neurons * self.stride_bytes)

    @property
    def table_bytes(self) -> int:
        return 4 * self.neurons * self.vectors

    def predictor_parts(self, rank: int) -> list[tuple[int, torch.dtype]]:
        """The elements and dtype of each."""
        matrices = rank * self.width, self.neurons * rank
        return [*((count, self.predictor_dtype) for count in matrices), (self.neurons, self.dtype)]

    def predictor_bytes(self, rank: int) -> int:
        return sum(padded(count * dtype.itemsize) for count, dtype in self.predictor_parts(rank))
