"""What torchrun has told this process. It needs no PyTorch."""

import contextlib
import os
import time
from collections.abc import Iterator

from ..._native import Error

_SECONDS_FOR_FIRST_TO_FAIL = 5


def process_count() -> int:
    """Schedulers set WORLD_SIZE for commands that run alone too, but not LOCAL_RANK."""
    count = os.environ.get("WORLD_SIZE", "")
    return int(count) if count.isdecimal() and "LOCAL_RANK" in os.environ else 1


def is_first() -> bool:
    """Whether this is the process that prints and writes."""
    return process_count() < 2 or os.environ.get("RANK") == "0"


@contextlib.contextmanager
def quiet_unless_first() -> Iterator[None]:
    if is_first():
        yield
        return
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        try:
            yield
        except Error:
            # If rank 0 has the same error, it reports it, and torchrun ends this rank meanwhile.
            time.sleep(_SECONDS_FOR_FIRST_TO_FAIL)
            raise
