"""Finding the files that a flag's files, folders and patterns stand for."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from ..._native import FormatError


def find_files(flag: str, given: Iterable[str]) -> list[Path]:
    """In the order given, and by name within a folder or pattern."""
    files = []
    for name in given:
        pattern = os.path.join(glob.escape(name), "*") if os.path.isdir(name) else name
        matches = [name] if os.path.isfile(name) else sorted(glob.glob(pattern, recursive=True))
        if not (found := [Path(match) for match in matches if os.path.isfile(match)]):
            raise FormatError(f"{flag} names {name}, which is not a file")
        files += found
    return files
