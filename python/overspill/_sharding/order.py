"""When the ranks can count on each other: while the model runs, and in what they do together."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import UntypedStorage, distributed

from .._native import Error
from .._torch import private
from .agenda import GATHER, Agenda
from .world import ROLL_CALL_SECONDS, World

_Value = TypeVar("_Value")
FEWEST_RANKS = 2  # Tests lower it, to take the sharded path through NCCL on one GPU.


class Order:
    def __init__(self) -> None:
        self.world = World()
        self.agenda = Agenda(self.world, _is_current)
        self.meet, self.unbroken = self.agenda.meet, self.agenda.unbroken
        # Collectives to run when the ranks next end something together, by service.
        self.unfinished: dict[int, Callable[[], None]] = {}
        self.after_backward: list[Callable[[], None]] = []
        # The memory of gradients that a script assigned, and that this backward pass has taken.
        self.taken = weakref.WeakKeyDictionary[UntypedStorage, str]()
        self.after_gathering: list[Callable[[], None]] = []
        # If set, the one rank whose writes to weights count. It need not wait for the others.
        self.writer: int | None = None
        self._depth = self._calls = 0

    @property
    def is_running(self) -> bool:
        return self._calls > 0 or private.in_backward()

    @property
    def is_serving(self) -> bool:
        """Whether the other ranks can be counted on to answer."""
        return self._depth > 0 or self.is_running

    def require_service(self, name: str) -> None:
        if not self.is_serving:
            raise Error(
                f"{name} is sharded over {self.world.size} ranks, and the others send their shards "
                f"only while the model runs. To read or write it elsewhere, {GATHER}."
            )
        self.note_backward()

    def run(self, call: Callable[[], _Value]) -> _Value:
        """Makes a call of the model. At its end this rank stays until no other needs it."""
        self.note_backward()
        calls, is_outermost = self._calls, not self.is_serving
        if is_outermost:
            self.unbroken.watch()
        try:
            self._calls = calls + 1
            result = call()
        finally:
            self._calls = calls
        if is_outermost:
            self.agenda.linger("the end of a forward pass")
        return result

    @contextlib.contextmanager
    def together(self, what: str, then: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Around something that every rank does. An error on one is raised on all.

        It may take one rank any time. `then` runs on all once it has ended well.
        """
        self.meet(f"the start of {what}")
        depth = self._depth
        try:
            self._depth = depth + 1
            with contextlib.nullcontext() if depth else self.agenda.showing_life():
                yield
        except Exception as error:
            self.agenda.fail(what, error)
            raise
        finally:
            self._depth = depth
        with self.unbroken:
            self.meet(f"the end of {what}")
            self._finish()
            then()

    def reading(self, what: str) -> contextlib.AbstractContextManager[None]:
        """As `together`, for what scripts often do on one rank, with the rest in a barrier."""
        if self.is_serving:
            return contextlib.nullcontext()
        if not self.agenda.call_roll(what):
            raise Error(
                f"{what} needs the shards of all {self.world.size} ranks, but not all of them "
                f"called it within {ROLL_CALL_SECONDS:g} s. Call it on every rank. Or {GATHER}, "
                "which waits for late ranks, and inside which rank 0 may call it alone."
            )
        return self.together(what)

    def note_backward(self) -> None:
        """In a backward pass, makes this rank stay at its end for the others' gradients."""
        passes = self.agenda.passes
        if not passes.is_new():
            return

        def end() -> None:
            # Unless they failed at one point, some ranks hold gradients that others have dropped.
            failed = "".join(f", after one failed in round {n}" for n in passes.take_failures())
            with self.unbroken:
                self.meet(f"the end of a backward pass{failed}")
                self._finish()
                for action in self.after_backward:
                    action()
            names = list(self.taken.values())
            self.taken.clear()
            if names:
                raise Error(
                    f"{names[0]} is sharded, so the tensor that was assigned to its grad cannot "
                    "follow a backward pass. Assign a clone, or delete the tensor before backward."
                )

        passes.open(self.agenda.round, end)

    def _finish(self) -> None:
        while self.unfinished:
            self.unfinished.pop(min(self.unfinished))()


_orders: weakref.WeakKeyDictionary[Any, Order] = weakref.WeakKeyDictionary()


def rank_count() -> int:
    """Of the default process group, or 0 if there is none."""
    has_group = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if has_group else 0


def current() -> Order | None:
    """The order, if these ranks have begun one."""
    return _orders.get(distributed.group.WORLD) if _orders and rank_count() else None


def _is_current(agenda: Agenda) -> bool:
    return (order := current()) is not None and order.agenda is agenda


def join() -> Order | None:
    """None for a single process. The first call is a collective."""
    if rank_count() >= FEWEST_RANKS and current() is None:
        _orders[distributed.group.WORLD] = Order()
    return current()
