"""Telling the user, unasked, that a run is slower than it need be."""

import warnings

from .._native import Pool
from .ceilings import known_ceilings


def warn_of_lost_time(pool: Pool) -> None:
    """For the start of each pass and the end of each step. The engine decides, and does so once."""
    if pool.is_losing_time() and (text := pool.warning(known_ceilings())):
        warn_of_slowness(text)


def warn_of_slowness(text: str) -> None:
    """No line of code is at fault, so none is shown."""
    warnings.warn_explicit(text, UserWarning, "overspill", 0)
