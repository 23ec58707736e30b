"""Following a reply while `generate` writes it: its tokens, its pace and its end."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from ..._models.generation_settings import as_list
from ..._runtime.report import report


@dataclasses.dataclass
class Pace:
    """Decoding alone: the prompt is left out, unless the replies had only their first tokens."""

    tokens: int = 0
    seconds: float = 0.0
    bytes_read: int = 0
    bytes_to_device: int = 0

    def add(self, start: "Pace", end: "Pace") -> None:
        for name in vars(self):
            setattr(self, name, getattr(self, name) + getattr(end, name) - getattr(start, name))


class TokenStream(transformers.StoppingCriteria):
    """The streamer of `generate`, and a stopping criterion for it.

    Only the streamer learns tokens, because a criterion may also be shown guesses that are then
    rejected. Both try every token for an end, where `generate` tries only the last of a pass.
    """

    def __init__(self, model: Any, stop_strings: Any, on_token: Callable[[int], None]) -> None:
        self.tokens: list[int] = []
        self.is_finished = False  # By a stop token or a stop string.
        self._model = model
        self._stop_tokens = as_list(model.generation_config.eos_token_id)
        self._stop_strings = stop_strings
        self._on_token = on_token
        self._is_interrupted = False
        self._prompt: list[int] | None = None
        self._passes = 0
        self.start = self._after_first = self.now()

    def now(self) -> Pace:
        moved = report(self._model).moved_bytes
        return Pace(len(self.tokens), time.perf_counter(), moved["disk_read"], moved["to_device"])

    def put(self, tokens: torch.Tensor) -> None:
        """Is given the prompt, and then the tokens of each pass."""
        if self._prompt is None:
            self._prompt = tokens.flatten().tolist()
            return
        for token in tokens.flatten().tolist():
            if self.is_finished:
                break
            self.tokens.append(token)
            self.is_finished = self._ends(self.tokens)
            self._on_token(token)
        self._passes += 1
        if self._passes == 1:
            self._after_first = self.now()
        else:
            self.start = self._after_first

    def end(self) -> None:
        pass

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> Any:
        assert self._prompt is not None
        untried = range(len(self.tokens), input_ids.shape[1] - len(self._prompt))
        stops = self.is_finished
        # Looking waits for the GPU, and `generate` finds a last stop token by itself.
        if self._stop_strings or len(untried) > 1:
            reply = input_ids[0, len(self._prompt) :].tolist()
            stops = stops or any(self._ends(reply[: at + 1]) for at in untried)
        return torch.full((1,), stops or self._is_interrupted, device=input_ids.device)

    def _ends(self, reply: list[int]) -> bool:
        if reply[-1] in self._stop_tokens:
            return True
        if not self._stop_strings:
            return False
        assert self._prompt is not None
        # As in transformers, a string may begin in the prompt.
        return bool(self._stop_strings(torch.tensor([self._prompt + reply]), None))

    @contextlib.contextmanager
    def stopping_at_ctrl_c(self) -> Iterator[None]:
        """It ends the reply between tokens, which leaves the cache whole. A second one raises."""

        def press(*_: Any) -> None:
            if self._is_interrupted:
                raise KeyboardInterrupt
            self._is_interrupted = True

        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, press))
            yield
