"""Reading a checkpoint's manifest. Whatever it returns is well formed."""

from __future__ import annotations

import json
import os
import zlib
from typing import Any, NamedTuple

import torch

from .._base import schema
from .._native import CheckpointReader, FormatError
from . import live, tree
from .entry import EntryFields, ManifestEntry


class ParameterGroup(NamedTuple):
    parameters: list[str]
    settings: Any  # Encoded, as are the other values of this type below.


class SavedOptimizer(NamedTuple):
    kind: str
    groups: list[ParameterGroup]
    state: dict[str, Any]


class _Fields(NamedTuple):
    tensors: list[EntryFields]
    model: dict[str, int]
    modules: dict[str, Any]
    optimizer: SavedOptimizer | None
    extra: Any


class Manifest(NamedTuple):
    path: str
    reader: CheckpointReader
    tensors: list[ManifestEntry]
    model: dict[str, int]
    modules: dict[str, Any]
    optimizer: SavedOptimizer | None
    extra: Any

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.reader.manifest())


def read(folder: str | os.PathLike[str]) -> Manifest:
    path = os.path.join(os.path.expanduser(folder), live.FILE_NAME)
    if not os.path.isfile(path):
        raise FormatError(
            f"there is no checkpoint in {os.fspath(folder)}: found no {live.FILE_NAME}. Give the "
            "folder that overspill.save wrote to."
        )
    reader = CheckpointReader(path)
    try:
        manifest = _parse(path, reader, json.loads(reader.manifest()))
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(
            f"{path} is damaged: its manifest is not valid ({error}). Use another checkpoint."
        ) from None
    for entry in manifest.tensors:
        if entry.offset is not None and entry.form.nbytes > 0:
            reader.check_bounds(entry.section, entry.name)
    return manifest


def _parse(path: str, reader: CheckpointReader, fields: Any) -> Manifest:
    tensors, model, modules, saved, extra = schema.parse(_Fields, fields)
    entries = [each.to_entry() for each in tensors]
    unused = set(range(len(entries)))

    def use(index: Any, may_be_elsewhere: bool = False) -> torch.Tensor:
        if type(index) is not int or index not in unused:
            raise ValueError("it refers to a tensor that is absent or already used")
        if entries[index].offset is None and not may_be_elsewhere:
            raise ValueError(f"{entries[index].name} has no values")
        unused.remove(index)
        return torch.empty(0, dtype=entries[index].form.dtype, device="cpu")

    for index in model.values():
        use(index, may_be_elsewhere=True)
    for value in (extra, *modules.values()):
        tree.decode(value, use)
    if saved is not None:
        for value in (*(group.settings for group in saved.groups), *saved.state.values()):
            if not isinstance(tree.decode(value, use), dict):
                raise ValueError("the optimizer's settings or state are not a dict")
        if saved.state.keys() - {name for group in saved.groups for name in group.parameters}:
            raise ValueError("the optimizer has state for a parameter that it lacks")
    return Manifest(path, reader, entries, model, modules, saved, extra)
