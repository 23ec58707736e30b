"""Turning Ctrl-C, SIGTERM and SIGHUP into a request to stop after the step."""

import contextlib
import os
import signal
from collections.abc import Iterator

from ..._sharding import roles
from . import launch

_NOTICE = b"\nStopping once the work so far is saved. Another Ctrl-C stops without saving.\n"
_SHOW_CURSOR = b"\x1b[?25h"  # The bar hides it, and stopping at once would leave it so.


class StopRequest:
    signal: int | None = None
    agreed: int | None = None

    def agree(self) -> None:
        """A signal reaches each rank at its own time, and all must stop after the same step."""
        self.agreed = next(filter(None, roles.collect(self.signal)), None)


@contextlib.contextmanager
def deferring_signals() -> Iterator[StopRequest]:
    request = StopRequest()

    def note(number: int, _: object) -> None:
        request.signal = number
        # The default action needs no Python, so it also works in the middle of a long call.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A terminal that closes sends two: one from its shell, and one from the kernel.
        signal.signal(signal.SIGHUP, lambda *_: None)
        with contextlib.suppress(OSError):  # Not `print`, which this may have interrupted.
            os.write(2, (_SHOW_CURSOR * os.isatty(2) + _NOTICE) * launch.is_first())

    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number, handler in before.items():
        if not (number == signal.SIGHUP and handler == signal.SIG_IGN):  # As under nohup.
            signal.signal(number, note)
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
