"""Lightning's checkpoint files, written and read without ever being whole in memory."""

import importlib
import mmap
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from .._base.saves import replace_file
from .._files.model.intercept import intercepting
from .._native import release_mapped_pages
from .._tensors.stored import StoredTensor
from .._torch import private

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13.
_LEAST_MAPPED_BYTES = 2**16


def save(_: Callable[..., Any], checkpoint: dict[str, Any], path: Any) -> None:
    """Lightning's own function builds the whole file in RAM."""
    if "optimizer_states" in checkpoint:  # As plain tensors, which load without overspill too.
        states = private.tree_map_only(StoredTensor, _in_a_file, checkpoint["optimizer_states"])
        checkpoint = checkpoint | {"optimizer_states": states}

    def write(file: BinaryIO) -> None:
        releasing: Any = _Releasing(file)
        torch.save(checkpoint, releasing)

    system, name = importlib.import_module("fsspec").url_to_fs(str(path))
    if "file" in system.protocol:
        replace_file(Path(name), write)
    else:
        with system.transaction, system.open(name, "wb") as file:
            write(file)


def _in_a_file(values: StoredTensor) -> torch.Tensor:
    return values.part_of(values.holder.lasting())


class _Releasing:
    """A file that takes what it has written out of RAM again, if that was mapped from a file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.flush = file.flush

    def write(self, data: Any) -> int:
        count = self._file.write(data)
        release_mapped_pages(np.frombuffer(data, np.uint8).ctypes.data, len(data))
        return count


def load(stock: Callable[..., Any], path: Any, map_location: Any = None, **options: Any) -> Any:
    """Large tensors stay in a local file until they are used."""
    if not (isinstance(path, str | Path) and zipfile.is_zipfile(path)):
        return stock(path, map_location=map_location, **options)

    def locate(storage: torch.UntypedStorage, place: str) -> Any:
        # A count of steps lives on, and would keep the space of the file after it was deleted.
        own = storage.clone() if storage.nbytes() < _LEAST_MAPPED_BYTES else storage
        moved = map_location(own, place) if map_location else None
        return own if moved is None and place == "cpu" else moved

    places: Any = locate if map_location is None or callable(map_location) else map_location
    with intercepting(torch.UntypedStorage, "from_file", _map):
        return torch.load(path, places, mmap=True, **options)


def _map(_: Any, path: str, *__: Any) -> torch.UntypedStorage:
    """Linux refuses PyTorch's own mapping of a file that is larger than the machine's memory."""
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
