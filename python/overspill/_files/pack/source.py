"""The model that a pack was made from: where it is, and whether it is still the same."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..._base import schema
from ..._native import FormatError
from ..._torch.interop import dtype_name
from ..model.entry import FileEntry
from . import files
from .manifest import Fingerprint, TensorMark, read_json


class PackSource(NamedTuple):
    name: str  # An absolute folder, or a name on the hub.
    revision: str | None

    def encode(self) -> bytes:
        return json.dumps(_SourceFile(*self)._asdict(), indent=1).encode() + b"\n"


class _SourceFile(NamedTuple):
    source: str
    revision: str | None = None


def read_source(path: Path) -> PackSource:
    """This file is the user's to edit, so it has no checksum."""
    try:
        name, revision = schema.parse(_SourceFile, read_json(path) if path.is_file() else None)
    except ValueError:
        name, revision = "", None
    if not (name.isprintable() and name.strip()):
        raise FormatError(
            f"{path} is missing or damaged. It should say where the pack's model is, as in "
            '{"source": "/models/t5"} or {"source": "google-t5/t5-large"}.'
        )
    if not name.startswith(("/", ".", "~")):
        return PackSource(name, revision)
    folder = os.path.abspath(path.parent / os.path.expanduser(name))
    if not os.path.isdir(folder):
        raise FormatError(
            f"the pack in {path.parent} needs the model that it was made from, which is not in "
            f'{folder}. If that has moved, set "source" in {path} to its folder or hub name.'
        )
    return PackSource(folder, None)


def fingerprint(entries: Mapping[str, FileEntry]) -> Fingerprint:
    stamp = _stamp(entries)  # First, so that a change during the reading spoils it.
    return Fingerprint({name: _mark(entry) for name, entry in _in_file_order(entries)}, stamp)


def difference(expected: Fingerprint, entries: Mapping[str, FileEntry]) -> str | None:
    """How the weights differ, if they do. Reads them only if their files have been touched."""
    if expected.stamp == _stamp(entries):
        return None
    for name in sorted(expected.tensors.keys() ^ entries.keys()):
        return f"{name} is {'new' if name in entries else 'missing'}"
    for name, entry in _in_file_order(entries):
        if _mark(entry) != expected.tensors[name]:
            return f"{name} in {entry.path} differs"
    return None


def _in_file_order(entries: Mapping[str, FileEntry]) -> list[tuple[str, FileEntry]]:
    return sorted(entries.items(), key=lambda item: (item[1].path, item[1].offset_bytes, item[0]))


def _form(entry: FileEntry) -> str:
    form = f"{dtype_name(entry.dtype)} {list(entry.shape)}"
    return form if entry.strides is None else f"{form} {list(entry.strides)}"


def _mark(entry: FileEntry) -> TensorMark:
    total = 0
    for chunk in entry.chunks():
        total = files.checksum(chunk, total)
    return TensorMark(_form(entry), total)


def _stamp(entries: Mapping[str, FileEntry]) -> str:
    states = {}
    for path in {entry.path for entry in entries.values()}:
        with files.reading(path) as file:
            status = os.fstat(file.fileno())
        # Unlike the modification time, the change time cannot be set back.
        states[path] = (
            os.path.realpath(path),
            status.st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
        )
    facts = [(name, states[e.path], e.offset_bytes, _form(e)) for name, e in entries.items()]
    return hashlib.sha256(json.dumps(sorted(facts)).encode()).hexdigest()
