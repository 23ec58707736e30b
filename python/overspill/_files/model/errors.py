"""Turning what transformers and the hub raise into our errors."""

import contextlib
import errno
import os
from collections.abc import Iterator

from ..._native import Error, FormatError, StorageError


@contextlib.contextmanager
def explaining_failure(source: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # The hub, each reader and each model's class have their own.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(
                f"cannot download {source}: {error.strerror}. Make room, or set HF_HOME to a "
                "folder on another drive."
            ) from error
        if "trust_remote_code=True" in str(error):
            raise FormatError(
                f"{source} needs code of its own to run. If you trust it, pass "
                "trust_remote_code=True to overspill.load."
            ) from error
        where = "" if os.path.exists(source) else " from the hub (no folder has that name)"
        kind = "" if isinstance(error, OSError) else f"{type(error).__name__}: "
        cause = " ".join(str(error).split())[:500]
        if isinstance(error, KeyError):  # Its text is the key alone.
            kind, cause = "", f"{cause} is missing from its files, or is not a known value"
        raise FormatError(f"cannot load the model {source}{where}: {kind}{cause}") from error
