"""Reading and writing runs of bytes, and their checksums."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from ... import _native
from ..._base.errors import storage_errors
from ..._native import FormatError

CHUNK_BYTES = 4 << 20


def bytes_of(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """A view, if the tensor is contiguous and on the host."""
    return tensor.cpu().contiguous().view(torch.uint8).numpy()


def checksum(data: bytes, earlier: int = 0) -> int:
    return _native.checksum(np.frombuffer(data, np.uint8), earlier)


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[BinaryIO]:
    with storage_errors(f"cannot read {path}"), open(path, "rb") as file:
        yield file


def read_exactly(file: BinaryIO, offset: int, count: int) -> bytes:
    data = os.pread(file.fileno(), count, offset)
    if len(data) != count:
        raise FormatError(f"{file.name} is damaged: it ends before byte {offset + count:,}")
    return data


def checksum_of_range(path: Path | str, offset: int, count: int) -> int:
    total, end = 0, offset + count
    with reading(path) as file:
        for start in range(offset, end, CHUNK_BYTES):
            total = checksum(read_exactly(file, start, min(CHUNK_BYTES, end - start)), total)
    return total


@contextlib.contextmanager
def writing_from(path: Path, offset: int) -> Iterator[BinaryIO]:
    """Drops what an interrupted run left after `offset`. What is written is synced at the end."""
    with open(path, "ab") as file:
        if file.tell() < offset:
            raise FormatError(f"{path} has lost what was written to it. Run overspill pack again.")
        file.truncate(offset)
        yield file
        file.flush()
        os.fsync(file.fileno())
