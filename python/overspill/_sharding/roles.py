"""For code that runs on every rank, and some of it on one. Alone, each does the plain thing."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from .order import current

_Arguments = ParamSpec("_Arguments")
_Value = TypeVar("_Value")


def rank() -> int:
    return order.world.rank if (order := current()) else 0


def count() -> int:
    return order.world.size if (order := current()) else 1


def count_on_machine() -> int:
    return order.world.size_on_machine if (order := current()) else 1


def collect(value: _Value) -> list[_Value]:
    """Every rank's."""
    return order.world.collect(value) if (order := current()) else [value]


def on_first(function: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
    """Every rank calls it, rank 0 runs it with the model at hand, and all get its result or error.

    Where the ranks already serve each other, rank 0 may call it alone, and the rest get None.
    """

    @functools.wraps(function)
    def shared(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        order = current()
        if order is None or order.is_serving:
            return function(*args, **kwargs) if rank() == 0 else cast(_Value, None)
        results: list[_Value] = []
        with order.together(function.__name__, lambda: results.extend(collect(own))):
            own = shared(*args, **kwargs)
        return results[0]

    return shared
