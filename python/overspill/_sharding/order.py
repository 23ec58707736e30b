"""The one order in which all ranks run their collectives.

Ranks need not want the same things: one may skip an expert, or generate for longer. So they go in
rounds. In each, every rank says what it is waiting for, all pick the same task from that, and all
take part in it. A rank with nothing to ask for waits at a meeting, and so keeps serving the others.
"""

import contextlib
import enum
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import distributed

from .. import _native
from .._native import Error
from .._torch import private
from .interrupts import Interrupts
from .rounds import InterruptedElsewhere, Rounds
from .world import ROLL_CALL_SECONDS, World

_Value = TypeVar("_Value")
FEWEST_RANKS = 2  # Tests lower it, to take the sharded path through NCCL on one GPU.
_GATHER = "have every rank enter `with overspill.gathered():`"
_SLOW = (
    "This rank has waited two minutes for the others to send their shards. If they are not running "
    f"the model, they never will: to run it on one rank, {_GATHER}."
)


class Task(NamedTuple):
    service: int
    kind: int
    index_in_service: int
    backward: int = 0
    position: int = 0  # In the model, so that the rank that is behind can be served first.


class Service(Protocol):
    def serve(self, task: Task, is_own: bool, given: Any) -> Any:
        """Every rank calls it at once. Only those whose own task it is use the result."""

    def rest(self) -> None:
        """No rank has a task, and the weights may be about to change."""


class _Meeting(enum.IntEnum):
    """They take the place of a service's number."""

    LOOSE = -1  # Over once every rank is at some meeting.
    STRICT = -2  # Over once every rank is at this one.
    FAILED = -3


class Order:
    def __init__(self) -> None:
        self.world = world = World()
        self._exchange = Rounds(world.new_group("gloo"), world.timeout, len(Task._fields))
        # Around a round and the collectives that follow it, which an interrupt must not part.
        self.unbroken = Interrupts(self._announce_interrupt)
        self.unbroken.watch()
        self._services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        # Collectives to run when the ranks next end something together, by service.
        self.unfinished: dict[int, Callable[[], None]] = {}
        self.after_backward: list[Callable[[], None]] = []
        self.after_gathering: list[Callable[[], None]] = []
        # If set, the one rank whose writes to weights count. It need not wait for the others.
        self.writer: int | None = None
        self._rounds = 0
        self._round_of_shared_error = -1
        self._is_broken = False
        self._depth = self._calls = 0
        self._backward_ending: Callable[[], object] = lambda: None
        # The last round of a backward pass that has not ended, and of those that never did.
        self._round_of_open_pass: int | None = None
        self._rounds_of_failed_passes: list[int] = []

    def add(self, service: Service) -> int:
        number = next(self._numbers)
        self._services[number] = service
        return number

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
                f"only while the model runs. To read or write it elsewhere, {_GATHER}."
            )
        self.note_backward()

    def ask(self, task: Task, given: Any = None) -> Any:
        """Serves other ranks' tasks until it is this one's turn, and returns its result."""
        with self.unbroken:
            while True:
                chosen = _first_of(self._post(task))
                result = self._serve(chosen, chosen == task, given if chosen == task else None)
                if chosen == task:
                    return result

    def meet(self, occasion: str) -> None:
        """Serves other ranks until all are here. Raises on all if they are at different points."""
        self.unbroken.watch()
        with self.unbroken:
            self._wait(_Meeting.STRICT, occasion)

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
            with self.unbroken:
                self._wait(_Meeting.LOOSE, "the end of a forward pass")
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
            with contextlib.nullcontext() if depth else self._exchange.showing_life():
                yield
        except Exception as error:
            if not self._is_broken and self._round_of_shared_error != self._rounds:
                with self.unbroken:
                    self._wait(_Meeting.FAILED, what, error)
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
        interrupts = self._exchange.interrupts
        occasion, next_interrupt = f"{self._rounds}/{interrupts}/{what}", str(interrupts + 1)
        # If another rank has been interrupted, the meeting that follows will say so.
        if not self.world.call_roll(occasion, unless=next_interrupt):
            raise Error(
                f"{what} needs the shards of all {self.world.size} ranks, but not all of them "
                f"called it within {ROLL_CALL_SECONDS:g} s. Call it on every rank. Or {_GATHER}, "
                "which waits for late ranks, and inside which rank 0 may call it alone."
            )
        return self.together(what)

    def note_backward(self) -> None:
        """In a backward pass, makes this rank stay at its end for the others' gradients."""
        if not private.in_backward() or self._backward_ending() is not None:
            return

        if self._round_of_open_pass is not None:
            self._rounds_of_failed_passes.append(self._round_of_open_pass)
        self._round_of_open_pass = self._rounds

        def end() -> None:
            # Unless they failed at one point, some ranks hold gradients that others have dropped.
            failed = "".join(f", after one failed in round {n}" for n in self._take_failures())
            with self.unbroken:
                self.meet(f"the end of a backward pass{failed}")
                self._finish()
                for action in self.after_backward:
                    action()

        # Only autograd holds it, so a pass that fails leaves nothing behind.
        self._backward_ending = weakref.ref(end)
        private.call_last_in_backward(end)

    def _announce_interrupt(self) -> None:
        self._forget_passes()
        if not self._is_broken and self is current():
            self._exchange.announce_interrupt()
            self.world.call_off(str(self._exchange.interrupts))

    def _forget_passes(self) -> None:
        """An interrupt stops all ranks after the same round, so they hold the same gradients."""
        self._take_failures()
        self._backward_ending = lambda: None

    def _take_failures(self) -> list[int]:
        failures, self._rounds_of_failed_passes = self._rounds_of_failed_passes, []
        self._round_of_open_pass = None
        return failures

    def _finish(self) -> None:
        while self.unfinished:
            self.unfinished.pop(min(self.unfinished))()

    def _wait(self, kind: _Meeting, occasion: str, error: Exception | None = None) -> None:
        own = Task(kind, 0, zlib.crc32(occasion.encode(errors="replace")))
        while True:
            posted = self._post(own)
            kinds = {task.service for task in posted}
            if max(kinds) >= 0:
                self._serve(_first_of(posted), False, None)
                continue
            for service in list(self._services.values()):
                service.rest()
            if _Meeting.FAILED in kinds:
                self._share_error(error)
                return
            if kind == _Meeting.LOOSE or len(set(posted)) == 1:
                return
            if _Meeting.LOOSE not in kinds:
                self._round_of_shared_error = self._rounds
                self._take_failures()
                raise _parted(self.world.collect(occasion))

    def _share_error(self, error: Exception | None) -> None:
        self._round_of_shared_error = self._rounds
        self._take_failures()
        errors = self.world.collect(error and (type(error).__name__, str(error)))
        if error is None:
            rank, (name, message) = next((r, each) for r, each in enumerate(errors) if each)
            kind = getattr(_native, name, None)
            if isinstance(kind, type) and issubclass(kind, Error):
                raise kind(f"rank {rank} failed: {message}")
            raise Error(f"rank {rank} failed with {name}: {message}")

    def _post(self, task: Task) -> list[Task]:
        if self._is_broken:
            raise Error(
                "this rank failed in the middle of a collective, so it cannot rejoin the others. "
                "Start the job again from its last checkpoint."
            )
        try:
            with self._breaking_on_error():
                posted = self._exchange.exchange(task, _SLOW if task.service >= 0 else None)
        except InterruptedElsewhere:
            self.unbroken.forestall()
            self._forget_passes()
            raise KeyboardInterrupt("another rank was interrupted") from None
        self._rounds += 1
        if self._round_of_open_pass is not None and private.in_backward():
            self._round_of_open_pass = self._rounds
        return [Task(*numbers) for numbers in posted]

    def _serve(self, task: Task, is_own: bool, given: Any) -> Any:
        with self._breaking_on_error():
            if (service := self._services.get(task.service)) is None:
                raise Error("another rank is using a sharded model that this one has deleted")
            return service.serve(task, is_own, given)

    @contextlib.contextmanager
    def _breaking_on_error(self) -> Iterator[None]:
        try:
            yield
        except InterruptedElsewhere:
            raise
        except BaseException:
            self._is_broken = True
            raise


def _first_of(posted: list[Task]) -> Task:
    """Any choice is correct. This one lets ranks that went different ways fall back into step."""
    tasks = (task for task in posted if task.service >= 0)
    return min(tasks, key=lambda j: (j.backward, -j.position if j.backward else j.position, j))


def _parted(occasions: list[str]) -> Error:
    odd = next(rank for rank, occasion in enumerate(occasions) if occasion != occasions[0])
    return Error(
        f"the ranks have left their shared order: rank 0 is at {occasions[0]}, and rank {odd} at "
        f"{occasions[odd]}. Every rank must set up the same model, and make the same backward "
        "passes, steps and writes to it. Before going on, zero the gradients on every rank."
    )


_orders: weakref.WeakKeyDictionary[Any, Order] = weakref.WeakKeyDictionary()


def rank_count() -> int:
    """Of the default process group, or 0 if there is none."""
    has_group = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if has_group else 0


def current() -> Order | None:
    """The order, if these ranks have begun one."""
    return _orders.get(distributed.group.WORLD) if _orders and rank_count() else None


def join() -> Order | None:
    """None for a single process. The first call is a collective."""
    if rank_count() >= FEWEST_RANKS and current() is None:
        _orders[distributed.group.WORLD] = Order()
    return current()
