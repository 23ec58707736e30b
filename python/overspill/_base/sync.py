"""Making what transformers and PEFT wrote survive a power loss. They do not sync it themselves."""

import errno
import os
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Its files and their names, but not what is in its subfolders."""
    for path in folder.iterdir():
        if path.is_file():
            sync(path)
    sync(folder)
