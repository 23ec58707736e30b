"""For code that runs on every rank, and some of it on one. Alone, each does the plain thing."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar, cast

from .._native import Error
from .._tensors.holder import with_mirrors
from .order import current
from .weight import refresh_mirrors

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
    def on_all(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Value:
        order = current()
        if order is None or order.is_serving:
            return function(*args, **kwargs) if rank() == 0 else cast(_Value, None)
        results: list[_Value] = []
        with order.together(function.__name__, lambda: results.extend(collect(own))):
            own = on_all(*args, **kwargs)
        return results[0]

    return on_all


@contextlib.contextmanager
def gathered() -> Iterator[None]:
    """Makes sharded weights, gradients and optimizer state usable anywhere in a `with` block.

    Every rank must enter it. Inside, any rank may read them or run the model, and each tensor is
    gathered as it is used, within the budgets. A write must be made by every rank. In a single
    process it does nothing.
    """
    order = current()
    if order is None or order.is_serving:
        yield
        return

    def conclude() -> None:
        for action in order.after_gathering:
            action()

    with order.together("overspill.gathered", conclude):
        yield


@contextlib.contextmanager
def written_by(rank: int) -> Iterator[None]:
    """As `gathered`, but all ranks take this one's writes to weights, and drop their own."""
    if (order := current()) is None:
        yield
        return
    if not 0 <= rank < order.world.size:
        raise Error(f"there is no rank {rank} among {order.world.size}")
    outer, order.writer = order.writer, rank
    try:
        with gathered():
            yield
            if outer is None and not order.is_running:
                order.meet("the end of one rank's writes")
                refresh_mirrors(with_mirrors())
    finally:
        order.writer = outer
