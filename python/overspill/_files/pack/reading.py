"""Opening a pack."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ..._native import FormatError
from ..model.entry import FileEntry
from ..origin import Range
from . import files, manifest
from .feed_forward import FeedForward
from .layout import (
    MANIFEST_NAME,
    SOURCE_NAME,
    UNFINISHED_NAME,
    WEIGHTS_FILE,
    LayerShape,
    PackFiles,
    padded,
)
from .manifest import Fingerprint, Manifest, damaged
from .source import difference, read_source


@dataclasses.dataclass(frozen=True, eq=False)
class PackedLayer:
    """A neuron is predicted to fire for the input `x` where `(x @ a.T) @ b.T + c` is positive."""

    name: str
    first: str
    up: str | None
    down: str
    neurons: int
    width: int
    vectors: int
    offset_bytes: int  # Of the first record.
    stride_bytes: int
    checksums: NDArray[np.uint32]  # [neurons, vectors]
    rank: int
    a: Range  # [rank, width]
    b: Range  # [neurons, rank]
    c: Range  # [neurons]
    active_fraction: float
    predicted_fraction: float
    recall: float
    false_positive_rate: float  # The fraction of silent neurons that are predicted.
    window_fractions: tuple[float, ...]  # For each of layout.WINDOWS.

    @property
    def paths(self) -> FeedForward:
        return FeedForward(self.name, self.first, self.up, self.down)


@dataclasses.dataclass(frozen=True, eq=False)
class Pack:
    folder: str
    source: str
    revision: str | None
    dtype: torch.dtype
    records_path: str
    predictors_path: str
    layers: list[PackedLayer]
    weights: Fingerprint

    @property
    def recall(self) -> float:
        """The fraction of all the firing neurons that the predictors find."""
        firing = [layer.neurons * layer.active_fraction for layer in self.layers]
        found = sum(count * layer.recall for count, layer in zip(firing, self.layers, strict=True))
        return found / sum(firing) if any(firing) else 1.0


def is_pack(path: str | os.PathLike[str]) -> bool:
    """True also of one that is unfinished or damaged, so that `read_pack` can say so."""
    folder = os.path.expanduser(path)
    names = MANIFEST_NAME, SOURCE_NAME, UNFINISHED_NAME
    return any(os.path.lexists(os.path.join(folder, name)) for name in names)


def read_pack(folder: str | os.PathLike[str]) -> Pack:
    """Verifies all but the records, which whoever reads one checks against `checksums`."""
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    for name in filter(WEIGHTS_FILE.fullmatch, sorted(os.listdir(root) if root.is_dir() else ())):
        raise FormatError(
            f"{root} holds a pack and also {name}, which the pack was not made from. Move the "
            "weights to a folder of their own."
        )
    contents, layers = read_contents(root)
    source, data = read_source(root / SOURCE_NAME), PackFiles.of(root, contents.tag)
    return Pack(
        str(root),
        source.name,
        source.revision,
        getattr(torch, contents.dtype),
        str(data.records),
        str(data.predictors),
        layers,
        contents.weights,
    )


def check_source(pack: Pack, entries: Mapping[str, FileEntry]) -> None:
    """Raises unless these are the weights that the pack was made from."""
    if cause := difference(pack.weights, entries):
        raise FormatError(
            f"the pack in {pack.folder} was made for other weights: {cause}. Run overspill pack "
            f'again, or set "source" in {os.path.join(pack.folder, SOURCE_NAME)} to the model '
            "that it was made from."
        )


def read_contents(root: Path) -> tuple[Manifest, list[PackedLayer]]:
    """All that does not depend on where the source is."""
    if not os.path.isfile(root / MANIFEST_NAME):
        if os.path.lexists(root / UNFINISHED_NAME):
            raise FormatError(
                f"the pack in {root} is unfinished: it has no {MANIFEST_NAME} yet. Run the same "
                "overspill pack command again, and it goes on from where it stopped."
            )
        raise FormatError(
            f"there is no pack in {root}: found no {MANIFEST_NAME}. Make one with overspill pack."
        )
    contents = manifest.read(root / MANIFEST_NAME)
    for name, expected in contents.copies.items():
        if files.checksum_of_range(root / name, 0, _size_of(root / name)) != expected:
            raise damaged(root / name, "it has changed since it was copied from the model")
    return contents, read_layers(contents, PackFiles.of(root, contents.tag))


def read_layers(contents: Manifest, data: PackFiles) -> list[PackedLayer]:
    dtypes = getattr(torch, contents.dtype), getattr(torch, contents.predictor_dtype)
    entries = contents.layers
    shapes = [
        LayerShape(e.neurons, e.width, 2 if e.paths.up is None else 3, *dtypes) for e in entries
    ]
    pairs = list(zip(entries, shapes, strict=True))
    _check_size(data.records, sum(shape.records_bytes for shape in shapes))
    _check_size(data.checksums, sum(shape.table_bytes for shape in shapes))
    _check_size(data.predictors, sum(shape.predictor_bytes(entry.rank) for entry, shape in pairs))

    layers, records_at, table_at, predictor_at = [], 0, 0, 0
    for entry, shape in pairs:
        with files.reading(data.checksums) as file:
            table = files.read_exactly(file, table_at, shape.table_bytes)
        if files.checksum(table) != entry.table_checksum:
            raise damaged(data.checksums, f"the table of {entry.paths.name} fails its checksum")
        count = shape.predictor_bytes(entry.rank)
        if (
            files.checksum_of_range(data.predictors, predictor_at, count)
            != entry.predictor_checksum
        ):
            cause = f"the predictor of {entry.paths.name} fails its checksum"
            raise damaged(data.predictors, cause)
        ranges = []
        for elements, dtype in shape.predictor_parts(entry.rank):
            ranges.append(Range(str(data.predictors), predictor_at, elements, dtype))
            predictor_at += padded(elements * dtype.itemsize)
        quality = entry.quality._asdict()
        quality["window_fractions"] = tuple(entry.quality.window_fractions)
        layers.append(
            PackedLayer(
                **entry.paths._asdict(),
                neurons=shape.neurons,
                width=shape.width,
                vectors=shape.vectors,
                offset_bytes=records_at,
                stride_bytes=shape.stride_bytes,
                checksums=np.frombuffer(table, "<u4").reshape(shape.neurons, -1).copy(),
                rank=entry.rank,
                a=ranges[0],
                b=ranges[1],
                c=ranges[2],
                **quality,
            )
        )
        records_at += shape.records_bytes
        table_at += shape.table_bytes
    return layers


def _size_of(path: Path) -> int:
    if not os.path.isfile(path):
        raise FormatError(f"{path} is missing from its pack. Run overspill pack again.")
    return path.stat().st_size


def _check_size(path: Path, expected: int) -> None:
    if (size := _size_of(path)) != expected:
        raise damaged(path, f"it has {size:,} bytes, and should have {expected:,}")
