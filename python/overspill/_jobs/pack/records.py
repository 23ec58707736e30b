"""Writing a layer's weights as one record for each neuron, and reading them back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _native
from ..._files.pack import files
from ..._files.pack.feed_forward import FeedForward
from ..._files.pack.layout import LayerShape, PackFiles
from ..._files.pack.manifest import damaged


class LayerLayout(NamedTuple):
    """A layer, and where it goes in the files."""

    paths: FeedForward
    shape: LayerShape
    records_at: int
    table_at: int


def layouts_of(model: Any, layers: list[FeedForward], dtype: torch.dtype) -> list[LayerLayout]:
    # A predictor gains more from twice the rank than from 16 more bits.
    predictor_dtype = torch.bfloat16 if dtype == torch.float32 else dtype
    layouts, records_at, table_at = [], 0, 0
    for layer in layers:
        neurons, width = model.get_submodule(layer.first).weight.shape
        shape = LayerShape(neurons, width, 2 if layer.up is None else 3, dtype, predictor_dtype)
        layouts.append(LayerLayout(layer, shape, records_at, table_at))
        records_at, table_at = records_at + shape.records_bytes, table_at + shape.table_bytes
    return layouts


@torch.no_grad()
def write_records(model: Any, layout: LayerLayout, data: PackFiles) -> int:
    """Also writes the layer's table of checksums, and returns the checksum of that."""
    layer, shape, sums = layout.paths, layout.shape, []
    by_row = [model.get_submodule(path).weight for path in (layer.first, layer.up) if path]
    down = model.get_submodule(layer.down).weight
    with files.writing_from(data.records, layout.records_at) as file:
        for part in _parts(shape):
            count = part.stop - part.start
            vectors = torch.empty(count, shape.vectors, shape.width, dtype=shape.dtype)
            for index, weight in enumerate(by_row):
                vectors[:, index] = weight[part]
            vectors[:, -1] = down[:, part].T
            raw = files.bytes_of(vectors)
            sums += _native.row_checksums(raw.reshape(-1, shape.vector_bytes))
            padding = (0, 0), (0, shape.stride_bytes - shape.record_bytes)
            file.write(np.pad(raw.reshape(count, -1), padding).data)
        file.write(bytes(shape.records_bytes - shape.neurons * shape.stride_bytes))
    table = np.array(sums, "<u4").tobytes()
    with files.writing_from(data.checksums, layout.table_at) as file:
        file.write(table)
    return files.checksum(table)


def read_records(layout: LayerLayout, data: PackFiles) -> Iterator[tuple[slice, torch.Tensor]]:
    """Some neurons at a time, as [neurons, vectors, width], each checked."""
    shape = layout.shape
    with files.reading(data.checksums) as file:
        table = np.frombuffer(files.read_exactly(file, layout.table_at, shape.table_bytes), "<u4")
    for part in _parts(shape):
        count, start = part.stop - part.start, layout.records_at + part.start * shape.stride_bytes
        with files.reading(data.records) as file:
            raw = np.frombuffer(files.read_exactly(file, start, count * shape.stride_bytes), "u1")
        vectors = raw.reshape(count, -1)[:, : shape.record_bytes].copy()
        sums = _native.row_checksums(vectors.reshape(-1, shape.vector_bytes))
        if sums != table[part.start * shape.vectors : part.stop * shape.vectors].tolist():
            raise damaged(data.records, f"a record of {layout.paths.name} fails its checksum")
        yield part, torch.from_numpy(vectors).view(shape.dtype).view(count, shape.vectors, -1)


def _parts(shape: LayerShape) -> Iterator[slice]:
    step = max(1, files.CHUNK_BYTES // shape.stride_bytes)
    for start in range(0, shape.neurons, step):
        yield slice(start, min(start + step, shape.neurons))
