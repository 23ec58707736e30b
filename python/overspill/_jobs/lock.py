"""Keeping a second command out of `--out`."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from .._base.console import say
from .._native import StorageError
from .._sharding import roles


@contextlib.contextmanager
def holding(out: Path, command: str = "train") -> Iterator[None]:
    """Makes the folder, and removes it again if it stays empty. A kill releases the lock too."""
    if roles.rank() > 0:
        yield
        return
    made = [path for path in (out, *out.parents) if not os.path.lexists(path)]
    path = out / ".lock"
    try:
        while (descriptor := _lock(path)) is None:
            pass
    except BlockingIOError:
        raise StorageError(
            f"another overspill {command} is writing to {out}. Wait for it, or choose another "
            "--out."
        ) from None
    except OSError as error:
        raise StorageError(f"cannot write to {out} (--out): {error.strerror}") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        os.close(descriptor)
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


def _lock(path: Path) -> int | None:
    """None if the last holder removed the file meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError as error:
        say(f"Cannot lock {path.parent}: {error.strerror}. Do not start a second run in it.")
        return descriptor
    with contextlib.suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    os.close(descriptor)
    return None
