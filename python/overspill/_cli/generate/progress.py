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

from ..._hf.generation_settings import as_list
from ..._report import report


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


class Progress(transformers.StoppingCriteria):
    """A stopping criterion for `generate`, and its streamer, which is how it learns the prompt.

    It tries every token for an end. `generate` tries only the last of those that a draft guessed.
    """

    def __init__(self, model: Any, stop_strings: Any, on_token: Callable[[int], None]) -> None:
        self.tokens: list[int] = []
        self.is_finished = False  # By a stop token or a stop string.
        self._model = model
        self._stop_tokens = as_list(model.generation_config.eos_token_id)
        self._stop_strings = stop_strings
        self._on_token = on_token
        self._is_interrupted = False
        self._seen: int | None = None
        self._passes = 0
        self.start = self._after_first = self.now()

    def now(self) -> Pace:
        moved = report(self._model).moved_bytes
        return Pace(len(self.tokens), time.perf_counter(), moved["disk_read"], moved["to_device"])

    def put(self, tokens: torch.Tensor) -> None:
        if self._seen is None:
            self._seen = tokens.shape[-1]

    def end(self) -> None:
        pass

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> Any:
        assert self._seen is not None
        for token in input_ids[0, self._seen :].tolist():
            if self.is_finished:
                break
            self._seen += 1
            self.tokens.append(token)
            self.is_finished = token in self._stop_tokens or bool(
                self._stop_strings and self._stop_strings(input_ids[:, : self._seen], None)
            )
            self._on_token(token)
        self._passes += 1
        if self._passes == 1:
            self._after_first = self.now()
        else:
            self.start = self._after_first
        return torch.full((1,), self.is_finished or self._is_interrupted, device=input_ids.device)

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
