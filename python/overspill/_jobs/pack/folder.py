"""The folder that a pack is written to: the progress so far, and the commit."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..._base.saves import replace_file
from ..._files.pack import manifest
from ..._files.pack.layout import (
    MANIFEST_NAME,
    SOURCE_NAME,
    UNFINISHED_NAME,
    WEIGHTS_FILE,
    PackFiles,
)
from ..._files.pack.manifest import LayerEntry, Manifest
from ..._files.pack.reading import read_contents
from ..._files.pack.source import PackSource
from ..._native import FormatError, StorageError, format_bytes, sync_path

_DATA_FILE = re.compile(rf"(?:{'|'.join(PackFiles._fields)})-([0-9a-f]{{8}})\.bin")


class Written(NamedTuple):
    """What is safely on disk."""

    identity: str  # Of the weights, dtype and text.
    tag: str
    tables: list[int]  # The checksum of each layer whose records are written.
    batches: int  # How many are captured.
    inputs: list[int]  # The checksum of each layer's inputs from those.
    recall: float
    layers: list[LayerEntry]  # Those whose predictors are trained, for that recall.


def check_destination(out: Path, copies: Mapping[str, bytes]) -> None:
    """Refuses a folder in which packing would replace anything but a pack of the same model."""
    if not out.is_dir():
        return
    if any(WEIGHTS_FILE.fullmatch(name) for name in os.listdir(out)):
        raise StorageError(f"{out} holds a model. Give the pack a folder of its own.")
    if (out / MANIFEST_NAME).exists() and not _holds_sound_pack(out):
        return
    for name, data in copies.items():
        if (out / name).exists() and (out / name).read_bytes() != data:
            raise StorageError(
                f"{out / name} is not this model's {name}, and packing would replace it. Choose "
                "another folder, or delete that one."
            )


def _holds_sound_pack(out: Path) -> bool:
    try:
        read_contents(out)
    except FormatError:
        return False
    return True


def _live_tag(out: Path) -> str | None:
    with contextlib.suppress(FormatError):
        if (out / MANIFEST_NAME).exists():
            return manifest.read(out / MANIFEST_NAME).tag
    return None


class UnfinishedPack:
    """A pack in the making. Nothing that an earlier pack uses is touched before `commit`."""

    def __init__(self, out: Path, identity: str, recall: float) -> None:
        self._out = out
        self._work = out / UNFINISHED_NAME
        self._path = self._work / "progress.json"
        progress = None
        if self._path.exists():
            with contextlib.suppress(FormatError):
                progress = manifest.decode(self._path, Written)
        if progress is not None and progress.recall != recall:
            progress = progress._replace(recall=recall, layers=[])
        # A run that was killed just after its commit leaves notes on files that are now in use.
        if (
            progress is None
            or progress.identity != identity
            or progress.tag == _live_tag(out)
            or not self._has_files_for(progress)
        ):
            self.abandon()
            progress = Written(identity, secrets.token_hex(4), [], 0, [], recall, [])
        self._work.mkdir(parents=True, exist_ok=True)
        self.note(progress)

    @property
    def data(self) -> PackFiles:
        return PackFiles.of(self._out, self.progress.tag)

    def inputs_path(self, layer: int) -> Path:
        return self._work / f"inputs-{layer}.bin"

    def _has_files_for(self, progress: Written) -> bool:
        data = PackFiles.of(self._out, progress.tag)
        needed = [*map(self.inputs_path, range(len(progress.layers), len(progress.inputs)))]
        needed += [data.records, data.checksums] if progress.tables else []
        needed += [data.predictors] if progress.layers else []
        return all(path.exists() for path in needed)

    def note(self, progress: Written) -> None:
        sync_path(self._out)
        replace_file(self._path, manifest.encode(progress))
        self.progress = progress

    def check_room(self, total_bytes: int) -> None:
        written = (path for path in (*self.data, *self._work.iterdir()) if path.exists())
        needed = total_bytes - sum(path.stat().st_size for path in written)
        if needed > (free := shutil.disk_usage(self._out).free):
            raise StorageError(
                f"packing needs {format_bytes(needed)} in {self._out}, which has "
                f"{format_bytes(free)} free. Make room, or calibrate on fewer tokens."
            )

    def commit(self, contents: Manifest, source: PackSource, copies: Mapping[str, bytes]) -> None:
        """The manifest's rename is the commit. The copies are the same in a sound earlier pack."""
        for name, data in copies.items():
            replace_file(self._out / name, data)
        replace_file(self._out / SOURCE_NAME, source.encode())
        replace_file(self._out / MANIFEST_NAME, manifest.encode(contents))
        self.abandon()

    def abandon(self) -> None:
        """Removes all that the pack in the folder, if there is one, does not use."""
        shutil.rmtree(self._work, ignore_errors=True)
        live = _live_tag(self._out)
        if live is None and (self._out / MANIFEST_NAME).exists():
            return  # It may be a later release's.
        for path in list(self._out.iterdir()) if self._out.is_dir() else ():
            if (match := _DATA_FILE.fullmatch(path.name)) and match[1] != live:
                path.unlink()
