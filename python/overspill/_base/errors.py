"""Putting other code's errors into our words."""

import contextlib
from collections.abc import Iterator

from .._native import StorageError


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def storage_errors(failure: str, remedy: str = "") -> Iterator[None]:
    """Raises an OSError as a StorageError, with its cause between `failure` and `remedy`."""
    try:
        yield
    except OSError as error:
        message = f"{failure}: {error.strerror or error}"
        raise StorageError(f"{message}. {remedy}" if remedy else message) from None
