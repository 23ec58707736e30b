"""The exchange in which every rank says what it is waiting for.

A rank may also post an *empty* message without waiting, which makes the others post theirs again.
That tells them that it is alive, or that it was interrupted.
"""

import contextlib
import datetime
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import distributed

from .._native import Error
from .collective import Collective, Group, talking

_LONG_WAIT = datetime.timedelta(seconds=120)
_SIGNS_OF_LIFE_IN_A_TIMEOUT = 10


class InterruptedElsewhere(Exception):
    """Another rank has been interrupted, and this one is now counted so too."""


class Rounds:
    def __init__(self, group: Group, timeout: datetime.timedelta, width: int) -> None:
        self.interrupts = 0  # How many this rank has had.
        self._group, self._width = group, width
        self._interval = timeout.total_seconds() / _SIGNS_OF_LIFE_IN_A_TIMEOUT
        self._posting = threading.RLock()
        self._empties: list[Collective] = []  # Those that may still be under way.

    def exchange(self, numbers: Sequence[int], if_slow: str | None) -> list[list[int]]:
        """Every rank's numbers. They pass between the hosts, so no GPU is waited for."""
        while True:
            collective = self._post(False, numbers)
            if if_slow is not None:
                with contextlib.suppress(RuntimeError):
                    collective.work.wait(_LONG_WAIT)
                if not collective.work.is_completed():
                    warnings.warn(if_slow, stacklevel=1)
            posted = collective.finish().view(-1, 2 + self._width).tolist()
            self._drop_finished_empties()
            if (most := max(interrupts for _, interrupts, *_ in posted)) > self.interrupts:
                self.interrupts = most
                raise InterruptedElsewhere
            if not any(is_empty or interrupts < most for is_empty, interrupts, *_ in posted):
                return [message[2:] for message in posted]

    def announce_interrupt(self) -> None:
        self.interrupts += 1
        self._post_empty()

    @contextlib.contextmanager
    def showing_life(self) -> Iterator[None]:
        """The others wait for as long as this lasts, unless the process dies or is frozen.

        An exchange must follow, to use up the messages.
        """
        over = threading.Event()

        def show() -> None:
            while not over.wait(self._interval):
                self._drop_finished_empties()
                if not self._empties:
                    self._post_empty()

        thread = threading.Thread(target=show, name="overspill-alive", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _post_empty(self) -> None:
        # The next exchange finds a dead rank too.
        with contextlib.suppress(Error), self._posting:
            self._empties.append(self._post(True, [0] * self._width))

    def _drop_finished_empties(self) -> None:
        with self._posting:
            self._empties = [each for each in self._empties if not each.work.is_completed()]

    def _post(self, is_empty: bool, numbers: Sequence[int]) -> Collective:
        with self._posting, talking():
            group = self._group()
            own = torch.tensor(
                [is_empty, self.interrupts, *numbers], dtype=torch.int64, device="cpu"
            )
            everyone = own.new_empty(group.size() * len(own))
            work = distributed.all_gather_into_tensor(everyone, own, group, True)
            return Collective(work, everyone, group)
