"""Making Ctrl-C reach every rank between the same two collectives."""

import math
import signal
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

# A timer's handler is the other way in which scripts interrupt themselves.
_SIGNALS = signal.SIGINT, signal.SIGALRM
# A launcher signals its ranks one after another.
_SAME_INTERRUPT_SECONDS = 2.0
_CLEANERS = "weakref", "_weakrefset", "torch.utils.weak"


class Interrupts:
    """A context, which may be nested, in which the handlers of those signals wait for its end."""

    def __init__(self, on_interrupt: Callable[[], None]) -> None:
        self._on_interrupt = weakref.WeakMethod(on_interrupt)
        self._depth = 0
        self._waiting: Callable[[], Any] | None = None
        self._forestalled_at = -math.inf

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0 and self._waiting is not None:
            self._deliver()

    def watch(self) -> None:
        """Call it often, since scripts and notebooks put in handlers of their own."""
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                if isinstance(handler, _Handler) and handler.owner() is not self:
                    handler = handler.inner
                if callable(handler) and not isinstance(handler, _Handler):
                    signal.signal(number, _Handler(self, handler))

    def forestall(self) -> None:
        """This rank is stopping for another's interrupt, so its own must not stop it again."""
        if self._waiting is None:
            self._forestalled_at = time.monotonic()
        self._waiting = None

    def receive(self, handle: Callable[[], Any], frame: FrameType | None) -> None:
        forestalled_at, self._forestalled_at = self._forestalled_at, -math.inf
        if time.monotonic() > forestalled_at + _SAME_INTERRUPT_SECONDS:
            self._waiting = handle
            if self._depth == 0 and not _would_be_lost(frame):
                self._deliver()

    def _deliver(self) -> None:
        handle, self._waiting = self._waiting, None
        try:
            if handle is not None:
                handle()
        except KeyboardInterrupt:
            if (on_interrupt := self._on_interrupt()) is not None:
                on_interrupt()
            raise


class _Handler:
    """It stays installed, so it must not keep the groups of a job that has ended."""

    def __init__(self, owner: Interrupts, inner: Callable[..., Any]) -> None:
        self.owner, self.inner = weakref.ref(owner), inner

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if (owner := self.owner()) is None:
            self.inner(number, frame)
        else:
            owner.receive(lambda: self.inner(number, frame), frame)


def _would_be_lost(frame: FrameType | None) -> bool:
    """Python ignores what a destructor raises, and this rank alone would go on."""
    while frame is not None:
        if frame.f_code.co_name == "__del__" or frame.f_globals.get("__name__") in _CLEANERS:
            return True
        frame = frame.f_back
    return False
