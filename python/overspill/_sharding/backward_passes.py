"""What a rank knows of its backward passes: the one that is open, and those that never ended."""

import weakref
from collections.abc import Callable

from .._torch import private


class BackwardPasses:
    def __init__(self) -> None:
        self._ending: Callable[[], object] = lambda: None
        # The last round of a pass that has not ended, and of those that never did.
        self._round_of_open: int | None = None
        self._rounds_of_failed: list[int] = []

    def is_new(self) -> bool:
        """Whether this thread is in a pass that has not been opened."""
        return private.in_backward() and self._ending() is None

    def open(self, round_number: int, end: Callable[[], None]) -> None:
        """Only autograd holds `end`, so a pass that fails leaves nothing behind."""
        if self._round_of_open is not None:
            self._rounds_of_failed.append(self._round_of_open)
        self._round_of_open = round_number
        self._ending = weakref.ref(end)
        private.call_last_in_backward(end)

    def note_round(self, number: int) -> None:
        if self._round_of_open is not None and private.in_backward():
            self._round_of_open = number

    def take_failures(self) -> list[int]:
        failures, self._rounds_of_failed = self._rounds_of_failed, []
        self._round_of_open = None
        return failures

    def forget(self) -> None:
        """An interrupt stops all ranks after the same round, so they hold the same gradients."""
        self.take_failures()
        self._ending = lambda: None
