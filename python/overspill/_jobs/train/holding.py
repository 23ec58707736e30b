"""Keeping a run's weights in this process for as long as they cannot be written."""

import itertools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from ..._base.console import say
from ..._base.errors import storage_errors
from ..._native import StorageError, format_bytes
from ..._sharding import roles
from .. import folder

_SECONDS_BETWEEN_LOOKS = 1
_MOST_LOOKS_BETWEEN_TRIES = 300  # A try may write a great deal before it fails.
_STEPS_OF_ROOM = 8


def until_written(what: str, out: Path, needed_bytes: int, write: Callable[[], None]) -> None:
    """Calls `write` until it raises no StorageError. Only a second signal ends the wait.

    Every rank waits here, since one that waited for another would time out.
    """
    said = None
    for failures in itertools.count(1):
        try:
            _make(out)
            write()
        except StorageError as error:
            cause = str(error).rstrip(".")
        else:
            return
        before = _look(out, needed_bytes)
        if (problem := cause.rpartition(": ")[2]) != said:
            said = problem
            say(
                f"Cannot save {what} yet: {cause}.\n"
                f"It needs up to {format_bytes(needed_bytes)} in {out}{_free(out)}. Make room "
                f"there, or move {out} aside and put a link to another drive in its place.\n"
                "Nothing is lost: this command holds the weights, and saves them as soon as it "
                "can. A second Ctrl-C gives them up."
            )
        for _ in range(min(2**failures, _MOST_LOOKS_BETWEEN_TRIES)):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if _look(out, needed_bytes) > before:
                break


@roles.on_first
def _make(out: Path) -> None:
    with storage_errors(f"cannot make {out}"):
        out.mkdir(parents=True, exist_ok=True)


@roles.on_first
def _look(out: Path, needed_bytes: int) -> int:
    """A figure that rises when another try is worth making."""
    free = free_bytes(out)
    return -1 if free is None else min(free, needed_bytes) * _STEPS_OF_ROOM // needed_bytes


def _free(out: Path) -> str:
    free = free_bytes(out)
    return ", which is not writable" if free is None else f", which has {format_bytes(free)} free"


def free_bytes(out: Path) -> int | None:
    """None if nothing can be written there."""
    try:
        there = folder.existing_part(out)
        if there.is_dir() and os.access(there, os.W_OK):
            return shutil.disk_usage(there).free
    except (OSError, StorageError):
        pass
    return None
