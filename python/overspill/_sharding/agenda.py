"""How the ranks agree on which collective comes next.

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
from typing import Any, NamedTuple, Protocol

from .. import _native
from .._native import Error
from .backward_passes import BackwardPasses
from .interrupts import Interrupts
from .rounds import InterruptedElsewhere, Rounds
from .world import World

GATHER = "have every rank enter `with overspill.gathered():`"
_SLOW = (
    "This rank has waited two minutes for the others to send their shards. If they are not running "
    f"the model, they never will: to run it on one rank, {GATHER}."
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


class Agenda:
    def __init__(self, world: World, is_current: Callable[["Agenda"], bool]) -> None:
        """`is_current` tells whether its process group is still the default one."""
        self._world, self._is_current = world, is_current
        self._exchange = Rounds(world.new_group("gloo"), world.timeout, len(Task._fields))
        # Around a round and the collectives that follow it, which an interrupt must not part.
        self.unbroken = Interrupts(self._announce_interrupt)
        self.unbroken.watch()
        self._services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self.passes = BackwardPasses()
        self.round = 0
        self._round_of_common_error = -1
        self._is_broken = False

    def add(self, service: Service) -> int:
        number = next(self._numbers)
        self._services[number] = service
        return number

    def ask(self, task: Task, given: Any = None) -> Any:
        """Serves other ranks' tasks until this one's is chosen, and returns its result."""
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

    def linger(self, occasion: str) -> None:
        """Serves other ranks until each is at some meeting."""
        with self.unbroken:
            self._wait(_Meeting.LOOSE, occasion)

    def fail(self, occasion: str, error: Exception) -> None:
        """Makes the other ranks raise it too, unless it came from them."""
        if not self._is_broken and self._round_of_common_error != self.round:
            with self.unbroken:
                self._wait(_Meeting.FAILED, occasion, error)

    def showing_life(self) -> contextlib.AbstractContextManager[None]:
        return self._exchange.showing_life()

    def call_roll(self, what: str) -> bool:
        """Whether all ranks come to this point soon. It serves none of them."""
        interrupts = self._exchange.interrupts
        # If another rank has been interrupted, the meeting that follows will say so.
        return self._world.call_roll(
            f"{self.round}/{interrupts}/{what}", unless=str(interrupts + 1)
        )

    def _announce_interrupt(self) -> None:
        self.passes.forget()
        if not self._is_broken and self._is_current(self):
            self._exchange.announce_interrupt()
            self._world.call_off(str(self._exchange.interrupts))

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
                self._spread_error(error)
                return
            if kind == _Meeting.LOOSE or len(set(posted)) == 1:
                return
            if _Meeting.LOOSE not in kinds:
                self._round_of_common_error = self.round
                self.passes.take_failures()
                raise _parted(self._world.collect(occasion))

    def _spread_error(self, error: Exception | None) -> None:
        self._round_of_common_error = self.round
        self.passes.take_failures()
        errors = self._world.collect(error and (type(error).__name__, str(error)))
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
            self.passes.forget()
            raise KeyboardInterrupt("another rank was interrupted") from None
        self.round += 1
        self.passes.note_round(self.round)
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
