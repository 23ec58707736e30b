"""Writing one reply with the stock `generate`, as it comes."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import torch
import transformers

from ..._model_files.checkpoint import first_line
from ..._native import Error
from ..._report import report
from ..console import say
from .cache import KeptCache
from .models import Models
from .settings import GenerateSettings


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


class Reply(NamedTuple):
    text: str
    token_ids: list[int]


class Writer:
    def __init__(
        self,
        models: Models,
        tokenizer: Any,
        context: int | None,
        settings: GenerateSettings,
        screen: TextIO | None,
    ) -> None:
        self.pace = Pace()
        self._models = models
        self._tokenizer = tokenizer
        self._context = context
        self._settings = settings
        self._screen = screen
        self._kept = KeptCache()

    def reply(self, prompt: list[int]) -> Reply:
        model, asked = self._models.main, self._settings.max_new_tokens
        # With an encoder, the reply follows one start token and not the prompt.
        before = 1 if model.config.is_encoder_decoder else len(prompt)
        most = min(asked, self._context - before) if self._context else asked
        tokens = torch.tensor([prompt], device=model.device)
        streamer = _Streamer(self._tokenizer, model, self._screen)
        with _stopping_at_ctrl_c() as interrupted:
            outputs = self._generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=most,
                streamer=streamer,
                stopping_criteria=transformers.StoppingCriteriaList([interrupted]),
                **self._kept.take(prompt),
            )
        self.pace.add(streamer.start, streamer.now())
        whole = outputs.sequences[0].tolist()
        # A draft starts each reply with an empty cache, so the main model must too.
        if not self._models.assistance:
            self._kept.keep(outputs, whole)
        new = whole[before:]
        stops = model.generation_config.eos_token_id
        if len(new) >= most and new[-1] not in (stops if isinstance(stops, list) else [stops]):
            limit = "--max-new-tokens" if most == asked else "the end of the model's context"
            say(f"The reply was stopped by {limit}, after {len(new):,} tokens.")
        return Reply(self._tokenizer.decode(new, skip_special_tokens=True), new)

    def _generate(self, **arguments: Any) -> Any:
        model, assistance = self._models
        fixed = {"use_cache": True, "num_beams": 1, "num_return_sequences": 1}
        try:
            return model.generate(
                **arguments,
                **fixed,
                **assistance,
                **self._settings.sampling,
                cache_implementation=None,
                return_dict_in_generate=True,
            )
        except ValueError as error:  # How transformers refuses a setting, or a draft.
            raise Error(f"transformers cannot generate this way: {first_line(error)}") from error


class _Streamer(transformers.TextStreamer):
    """Shows the text, and notes when the first tokens came."""

    def __init__(self, tokenizer: Any, model: Any, screen: TextIO | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._model = model
        self._screen = screen
        self._tokens = self._passes = 0
        self.start = self._after_first = self.now()

    def now(self) -> Pace:
        moved = report(self._model).moved_bytes
        return Pace(self._tokens, time.perf_counter(), moved["disk_read"], moved["to_device"])

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self._tokens += value.numel()
            self._passes += 1
            if self._passes == 1:
                self._after_first = self.now()
            else:
                self.start = self._after_first
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._screen is not None:
            print(text, end="\n" if stream_end else "", file=self._screen, flush=True)


class _Interrupted(transformers.StoppingCriteria):
    def __init__(self) -> None:
        self.was_pressed = False

    def __call__(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> Any:
        return torch.full((len(input_ids),), self.was_pressed, device=input_ids.device)


@contextlib.contextmanager
def _stopping_at_ctrl_c() -> Iterator[_Interrupted]:
    """It ends the reply between tokens, which leaves the cache whole. A second one raises."""
    interrupted = _Interrupted()

    def press(*_: Any) -> None:
        if interrupted.was_pressed:
            raise KeyboardInterrupt
        interrupted.was_pressed = True

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, press))
        yield interrupted
