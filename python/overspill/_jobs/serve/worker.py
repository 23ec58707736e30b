"""The thread that owns the model, and what passes between it and the server's event loop."""

import contextlib
import functools
import queue
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..._models.chat.reasoning import SplitReply
from ..._native import release_freed_memory
from ..batching.requests import Request
from ..batching.scheduler import Scheduler
from .errors import ApiError
from .orders import Choice

IDLE_SECONDS = 1.0  # After so long with no work, what the passes freed goes back to the system.


class Update(NamedTuple):
    """What one pass added to one choice. The request's lists only grow, so they can be read."""

    number: int  # Of the choice.
    parts: SplitReply
    length: int  # Of the request's tokens.
    finish: str | None


Listener = Callable[[Update | Exception], None]


class _Job(NamedTuple):
    number: int
    choice: Choice
    listener: Listener


class Worker:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._jobs: dict[Request, _Job] = {}
        self._is_stopping = False

    @contextlib.contextmanager
    def working_on(self, choices: list[Choice], listener: Listener) -> Iterator[None]:
        """For any thread. Leaving the block ends the work. `listener` is called in the worker's."""
        self._inbox.put(functools.partial(self._start, choices, listener))
        try:
            if self._is_stopping:
                raise _stopping()
            yield
        finally:
            self._inbox.put(functools.partial(self._drop, choices))

    def stop(self) -> None:
        """Makes `run` return after its pass. A signal's handler may call this."""
        self._is_stopping = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        try:
            while not self._is_stopping:
                if self._inbox.empty() and self._scheduler.is_busy:
                    self._step()
                else:
                    self._next_task()()
        finally:
            self._is_stopping = True
            while not self._inbox.empty():
                self._inbox.get()()
            for job in self._jobs.values():
                job.listener(_stopping())

    def _next_task(self) -> Callable[[], None]:
        try:
            return self._inbox.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            release_freed_memory()
        return self._inbox.get()

    def _start(self, choices: list[Choice], listener: Listener) -> None:
        for number, choice in enumerate(choices):
            self._jobs[choice.request] = _Job(number, choice, listener)
            self._scheduler.add(choice.request)

    def _drop(self, choices: list[Choice]) -> None:
        for choice in choices:
            self._scheduler.stop(choice.request)
            self._jobs.pop(choice.request, None)

    def _step(self) -> None:
        for request in self._scheduler.step():
            job = self._jobs[request]
            try:
                job.listener(request.error or self._update(job))
            except Exception as error:  # A tokenizer or a parser can raise anything.
                self._scheduler.stop(request)
                job.listener(error)
            if request.finish:
                del self._jobs[request]

    def _update(self, job: _Job) -> Update:
        request, transcript, _ = job.choice
        parts = SplitReply("", "")
        if request.tokens and request.tokens[-1] not in self._scheduler.stop_tokens:
            parts = transcript.add(request.tokens[-1])
        if transcript.is_stopped:
            self._scheduler.stop(request)
        finish: str | None = request.finish
        if finish:
            rest = transcript.end(is_finished=finish == "stop")
            parts = SplitReply(parts.reasoning + rest.reasoning, parts.answer + rest.answer)
            finish = (
                "tool_calls" if transcript.calls else "stop" if transcript.is_stopped else finish
            )
        return Update(job.number, parts, len(request.tokens), finish)


def _stopping() -> ApiError:
    return ApiError("the server is stopping", status=503)
