"""Wrapping another library's function for the rest of the process."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Calls `around(original, *args, **kwargs)` for it, if the module or class itself has it."""
    if (original := vars(owner).get(name)) is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
