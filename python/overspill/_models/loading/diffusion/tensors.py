"""The deferred tensors of one of diffusers' models."""

import collections
import math
from typing import NamedTuple

import torch
from torch import nn

from ...._files.encoded import FLOAT_ENCODINGS, Band, Encoded
from ...._files.gguf.header import Gguf, GgufTensor
from ...._files.gguf.location import fetch_gguf
from ...._files.model import weights
from ...._files.model.entry import FileEntry
from ...._files.model.schemes import Quantization
from ...._native import FormatError
from ...._torch.interop import DTYPES
from ..completeness import check_no_scales
from ..deferred import DeferredTensor
from ..encoded import checked, with_floats
from ..scaled import scaled_tensors

# ComfyUI's converter stores a tensor in another shape, if its rows would not be whole groups.
_TRUE_SHAPE = "comfy.gguf.orig_shape."


class Saved(NamedTuple):
    tensors: dict[str, torch.Tensor]
    is_quantized: bool
    versions: weights.Versions

    @classmethod
    def in_files(
        cls,
        source: str,
        paths: list[str],
        quantization: Quantization | None = None,
        skeleton: nn.Module | None = None,
    ) -> "Saved":
        versions, entries = weights.versions_of(paths), weights.read_entries(paths)
        if quantization is not None and skeleton is not None:
            return cls(dict(scaled_tensors(entries, quantization, skeleton)), True, versions)
        tensors = {name: DeferredTensor.of(entry) for name, entry in entries.items()}
        layers = {name.rpartition(".")[0] for name, each in tensors.items() if each.itemsize == 1}
        check_no_scales(source, tensors, {n for n in tensors if n.rpartition(".")[0] in layers})
        return cls(dict(tensors), False, versions)

    @classmethod
    def in_gguf(cls, gguf: Gguf) -> "Saved":
        gguf = fetch_gguf(gguf)
        floats = {
            name: FileEntry(*tensor.plane, _shape_of(gguf, tensor), dtype)
            for name, tensor in gguf.tensors.items()
            if (dtype := FLOAT_ENCODINGS.get(tensor.encoding))
        }
        packed = {name: _matrix(each) for name, each in gguf.tensors.items() if name not in floats}
        if not packed:
            return cls({n: DeferredTensor.of(e) for n, e in floats.items()}, False, gguf.versions)
        tensors = with_floats(packed, floats).items()
        shaped = {name: each.view(_shape_of(gguf, gguf.tensors[name])) for name, each in tensors}
        return cls(shaped, True, gguf.versions)

    @property
    def dtype(self) -> torch.dtype:
        """That of most of its values."""
        counts = collections.Counter[torch.dtype]()
        for tensor in self.tensors.values():
            counts[tensor.dtype] += tensor.numel()
        most = max(counts, key=counts.__getitem__, default=torch.float32)
        return most if most in DTYPES else torch.bfloat16 if most.itemsize == 1 else torch.float32

    def check_is_in(self, paths: list[str]) -> None:
        if self.versions.keys() != set(paths):
            raise FormatError(f"{paths[0]} is not among the files that the model had a moment ago")

    def check_unchanged(self) -> None:
        weights.check_unchanged(self.versions)


def shapes_in(file: Gguf | str) -> dict[str, torch.Tensor]:
    """On the meta device. A file on the hub is not downloaded."""
    if isinstance(file, Gguf):
        shapes = {name: _shape_of(file, tensor) for name, tensor in file.tensors.items()}
    else:
        shapes = {name: entry.shape for name, entry in weights.read_entries([file]).items()}
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


def _matrix(tensor: GgufTensor) -> Encoded:
    rows, columns = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    band = Band(tensor.encoding, rows, (tensor.plane,))
    return checked(tensor.name, Encoded((rows, columns), (band,), columns))


def _shape_of(gguf: Gguf, tensor: GgufTensor) -> tuple[int, ...]:
    shape = gguf.metadata.get(key := _TRUE_SHAPE + tensor.name, list(tensor.shape))
    are_sides = isinstance(shape, list) and all(type(side) is int and side > 0 for side in shape)
    if not are_sides or math.prod(shape) != math.prod(tensor.shape):
        raise FormatError(f"{key} in {gguf.name} is not a shape of that tensor's values")
    return tuple(shape)
