"""An array that can be larger than memory."""

import contextlib
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .._base.errors import storage_errors


class DiskArray:
    """Grows at its end, in an unnamed file. Mapping it would make its pages count in RSS."""

    def __init__(self, folder: Path, dtype: DTypeLike) -> None:
        self._folder = folder
        self._dtype = np.dtype(dtype)
        self._length = 0
        with self._reporting_failure():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        # Closing it this way drops what is unwritten, which a full disk would refuse again.
        weakref.finalize(self, self._file.raw.close)

    def __len__(self) -> int:
        return self._length

    def extend(self, values: ArrayLike) -> None:
        array = np.asarray(values, self._dtype)
        with self._reporting_failure():
            self._file.write(array.tobytes())
        self._length += array.size

    def flush(self) -> None:
        """After this, reading needs no room on the drive."""
        with self._reporting_failure():
            self._file.flush()

    def read(self, start: int, stop: int) -> NDArray[Any]:
        size = self._dtype.itemsize
        self.flush()
        with self._reporting_failure():
            data = os.pread(self._file.fileno(), (stop - start) * size, start * size)
        return np.frombuffer(data, self._dtype)

    def _reporting_failure(self) -> contextlib.AbstractContextManager[None]:
        return storage_errors(
            f"cannot keep the tokenized data in {self._folder}",
            "Free some space, or choose another --out.",
        )
