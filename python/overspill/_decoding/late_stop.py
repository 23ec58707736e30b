"""Letting `generate` queue a token's pass before it knows whether the last token ended the text.

The GPU then never waits for Python. If the text had ended, the pass is undone: no streamer, logits
processor or stopping criterion learns of it, and the cache and the random state are put back.
"""

import functools
import math
import threading
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, DynamicLayer, StoppingCriteriaList, masking_utils
from transformers.generation import utils

from .._base.patching import wrap
from .._torch import private
from .._torch.override import runs_trusted_code
from .._torch.packages import TRUSTED, package_of
from .replay.program import Refusal
from .replay.recording import idle_hooks


class Marker:
    """A point in the work that is queued on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.Event(device, blocking=True)
        self._event.record(torch.cuda.current_stream(device))

    def is_passed(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        self._event.synchronize()


class _Pass(NamedTuple):
    cache: Any
    end: Marker


class _Token(NamedTuple):
    """One that has been chosen, and is on its way to the host."""

    streamer: Any
    values: torch.Tensor  # For each text: the token, and then whether the text goes on.
    arrival: Marker
    cache: Any


class LateStop:
    """For one run of transformers' sampling loop, which is to use `criteria` and `process`."""

    def __init__(self, model: Any, config: Any, cache: Any, mask: Any, criteria: Any) -> None:
        self.criteria = StoppingCriteriaList(criteria)
        self._model = model
        self._samples = config.do_sample
        self._keeps_cache = config.return_dict_in_generate or private.is_callers_cache(cache)
        self._most_length = criteria.max_length or 0
        sizes = model.config.get_text_config()
        self._context = getattr(sizes, "max_position_embeddings", None) or math.inf
        self._first_context = getattr(sizes, "original_max_position_embeddings", None)
        is_idle = isinstance(mask, torch.Tensor) and mask.dim() == 2 and bool((mask == 1).all())
        self._idle_mask_length = mask.shape[1] if is_idle else None
        self.idle_mask: Any = None  # The one that the pass ahead was given, if it hides nothing.
        self._is_first = True
        self._unwatched: tuple[int, bool] | None = None  # With how many hooks had been made then.
        self._latest: _Pass | None = None  # It may be a logits processor's.
        self._own: _Pass | None = None
        self._pending: _Token | None = None
        self._last: _Token | None = None  # Set once a pass has come after the end.
        self._random_state: torch.Tensor | None = None

    @property
    def is_ahead(self) -> bool:
        """Whether the pass that runs now is the loop's own, with tokens that it has just chosen."""
        return self._pending is not None

    def note_mask(self, mask: Any) -> None:
        is_own = isinstance(mask, torch.Tensor) and mask.shape[1:] == (self._idle_mask_length,)
        self.idle_mask = mask if is_own and self.is_ahead else None

    def note_left_pass(self, result: Any, device: torch.device) -> None:
        values = result.values() if isinstance(result, dict) else ()
        cache = next((each for each in values if type(each) is DynamicCache), None)
        self._latest = _Pass(cache, Marker(device))

    def process(self, processors: Any, ids: torch.Tensor, scores: torch.Tensor) -> Any:
        """Stands for the logits processors. First it settles the token before, if that is due."""
        self._own, self.idle_mask = self._latest, None
        if (token := self._pending) is None:
            return processors(ids, scores)
        try:
            self.stream_pending()
        except BaseException:
            self._undo(token)
            raise
        if token.values[1].any():
            return processors(ids, scores)
        self._last = token
        self.criteria.clear()
        if self._samples and self._random_state is None:
            self._random_state = torch.cuda.get_rng_state(self._model.device)
        return torch.zeros_like(scores)

    def stream_pending(self) -> None:
        token, self._pending = self._pending, None
        if token is not None:
            token.arrival.wait()
            if token.streamer is not None:
                token.streamer.put(token.values[0].clone())

    def check(
        self, stock: Any, loop: Any, unfinished: torch.Tensor, tokens: torch.Tensor, length: int
    ) -> bool:
        """Returns whether the loop is to stop."""
        if self._last is not None:
            return True
        own, self._latest = self._own, None
        is_first, self._is_first = self._is_first, False  # Nothing is to delay the first token.
        if self._idle_mask_length is not None:
            self._idle_mask_length += 1
        # If something has waited for the pass already, the answer costs nothing.
        if is_first or own is None or own.end.is_passed() or not self._can_undo(own.cache, length):
            stops = bool(stock(loop, unfinished, tokens, length))
            self._latest = None  # The streamer may have called the model.
            return stops
        values = torch.stack([tokens, unfinished]).to("cpu", non_blocking=True)
        self._pending = _Token(loop.streamer, values, Marker(tokens.device), own.cache)
        if self._may_drop_out:
            self._random_state = torch.cuda.get_rng_state(self._model.device)
        return False

    def finish(self) -> int:
        """Returns how many steps the loop is to undo."""
        if self._last is None:
            return 0
        self._undo(self._last)
        return 1

    def _undo(self, token: _Token) -> None:
        if self._random_state is not None:
            torch.cuda.set_rng_state(self._random_state, self._model.device)
        if self._keeps_cache:
            token.cache.crop(-1)

    def _can_undo(self, cache: Any, length: int) -> bool:
        if cache is None or cache.offloading or length >= self._most_length:
            return False
        if self._keeps_cache and any(type(each) is not DynamicLayer for each in cache.layers):
            return False
        # Past its context a model may fail, or rescale its positions for good. Past a first,
        # shorter one, it may start a new cache.
        lengths = (each.get_seq_length() for each in cache.layers if isinstance(each, DynamicLayer))
        past = next(lengths, length - 1)
        is_whole = past >= max(length - 1, 1)
        is_at_a_limit = past >= self._context or past == self._first_context
        return is_whole and not is_at_a_limit and self._is_unwatched()

    def _is_unwatched(self) -> bool:
        if self._unwatched is None or self._unwatched[0] != RemovableHandle.next_id:
            self._unwatched = RemovableHandle.next_id, _is_unwatched(self._model)
        return self._unwatched[1]

    @functools.cached_property
    def _may_drop_out(self) -> bool:
        return any(each.training for each in self._model.modules())


def _is_unwatched(model: Any) -> bool:
    """Whether a pass too many would go unnoticed."""
    try:
        idle_hooks(model)
    except Refusal:
        return False
    return not private.has_hooks(model) and all(map(runs_trusted_code, model.modules()))


def can_be_late(streamer: Any) -> bool:
    """Other code could read the cache, or change the model for the next token."""
    kind = type(streamer)
    return streamer is None or (
        package_of(kind.__module__) in TRUSTED and not any(hasattr(kind, k) for k in vars(streamer))
    )


class _Running(threading.local):
    stop: LateStop | None = None  # Of this thread's innermost loop.


running = _Running()


@functools.cache
def wrap_stop_check() -> bool:
    """Returns whether transformers has one. Its loop can then undo a step."""
    if (check := getattr(utils, "StopCheck", None)) is None:
        return False
    wrap(check, "__call__", _check)
    wrap(check, "finish", _finish)
    wrap(masking_utils, private.MASK_PREPARATION, _prepare_mask)
    return True


def _prepare_mask(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers would wait for the GPU, to learn that the mask hides nothing."""
    if running.stop is not None and (idle := running.stop.idle_mask) is not None:
        args = tuple(None if each is idle else each for each in args)
    return stock(*args, **kwargs)


def _check(stock: Any, own: Any, /, *args: Any) -> Any:
    return stock(own, *args) if running.stop is None else running.stop.check(stock, own, *args)


def _finish(stock: Any, own: Any) -> Any:
    return stock(own) if running.stop is None else running.stop.finish()
