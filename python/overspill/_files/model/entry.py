"""Where one tensor is in a model's files, and reading its bytes."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import torch

from ..._native import FormatError, StorageError

_CHUNK_BYTES = 4 << 20


class FileEntry(NamedTuple):
    path: str
    offset_bytes: int  # In the member if there is one, and otherwise in the file.
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # None if it is contiguous.
    member: str | None = None  # Of a zip file, if it is compressed there.

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    def chunks(self) -> Iterator[bytes]:
        """The bytes of its span."""
        left = self.span * self.dtype.itemsize
        try:
            with self._opened() as file:
                file.seek(self.offset_bytes)
                while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
                    left -= len(chunk)
                    yield chunk
        except Exception as error:  # Each kind of compression has its own.
            if isinstance(error, OSError) and error.errno is not None:
                raise StorageError(f"cannot read {self.path}: {error.strerror}") from None
            raise FormatError(f"{self.path} is damaged: {error}. Download it again.") from error
        if left:
            raise FormatError(f"{self.path} was cut short while it was being read")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        if self.member is None:
            with open(self.path, "rb") as file:
                yield file
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                yield member
