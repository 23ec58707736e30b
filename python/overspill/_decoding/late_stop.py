"""Letting `generate` queue a token's pass before it knows whether the last token ended the text.

The GPU then never waits for Python. If the text had ended, the pass is undone: no streamer, logits
processor or stopping criterion learns of it, and the cache and the random state are put back.
"""

import functools
import threading
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, StoppingCriteriaList
from transformers.generation import utils

from .._base.patching import wrap
from .._torch import private
from .._torch.override import runs_trusted_code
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


class LateStop:
    """For one run of transformers' sampling loop."""

    def __init__(
        self, model: Any, config: Any, cache: DynamicCache, mask: Any, criteria: Any
    ) -> None:
        self._model = model
        self._samples = config.do_sample
        is_kept = config.return_dict_in_generate or private.is_callers_cache(cache)
        self._kept_cache = cache if is_kept else None
        # Past its context a model may fail, or rescale its positions for good.
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._most_length = min(filter(None, (criteria.max_length, context)), default=0)
        self._has_no_padding = (
            isinstance(mask, torch.Tensor) and mask.dim() == 2 and bool((mask == 1).all())
        )
        self.criteria = StoppingCriteriaList(criteria)  # The loop is to use these.
        self._end_of_pass: Marker | None = None
        # The streamer, the last tokens beside whether each text goes on, and when those arrive.
        self._pending: tuple[Any, torch.Tensor, Marker] | None = None
        self._has_overrun = False
        self._random_state: tuple[torch.Tensor, torch.device] | None = None

    @property
    def is_ahead(self) -> bool:
        """Whether the pass that runs now is the loop's own, with tokens that it has just chosen."""
        return self._pending is not None

    def note_end_of_pass(self, device: torch.device) -> None:
        self._end_of_pass = Marker(device)

    def without_idle_mask(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A model would wait for the GPU, to learn that the mask hides nothing."""
        is_idle = self.is_ahead and self._has_no_padding and kwargs.get("position_ids") is not None
        return kwargs | {"attention_mask": None} if is_idle else kwargs

    def process(self, processors: Any, ids: torch.Tensor, scores: torch.Tensor) -> Any:
        """The loop is to call this in place of its logits processors."""
        if self._pending is not None:
            (streamer, values, copied), self._pending = self._pending, None
            copied.wait()
            if streamer is not None:
                streamer.put(values[0].clone())
            self._has_overrun = not values[1].any()
        if not self._has_overrun:
            return processors(ids, scores)
        self.criteria.clear()
        return torch.zeros_like(scores)

    def check(
        self, stock: Any, own: Any, unfinished: torch.Tensor, tokens: torch.Tensor, length: int
    ) -> bool:
        if self._has_overrun:
            return True
        end, self._end_of_pass = self._end_of_pass, None
        # If something has waited for the pass already, the answer costs nothing.
        if end is None or end.is_passed() or not self._can_undo(length):
            return bool(stock(own, unfinished, tokens, length))
        values = torch.stack([tokens, unfinished]).to("cpu", non_blocking=True)
        self._pending = own.streamer, values, Marker(tokens.device)
        if self._draws:
            self._random_state = torch.cuda.get_rng_state(tokens.device), tokens.device
        return False

    def finish(self) -> int:
        """Returns how many steps the loop is to undo."""
        if not self._has_overrun:
            return 0
        if self._random_state is not None:
            torch.cuda.set_rng_state(*self._random_state)
        if self._kept_cache is not None:
            self._kept_cache.crop(-1)
        return 1

    def _can_undo(self, length: int) -> bool:
        layers = () if self._kept_cache is None else self._kept_cache.layers
        return (
            length < self._most_length
            and all(type(each) is DynamicLayer for each in layers)
            and self._is_unwatched
        )

    @functools.cached_property
    def _is_unwatched(self) -> bool:
        """Whether a pass too many would go unnoticed."""
        try:
            idle_hooks(self._model)
        except Refusal:
            return False
        return not private.has_hooks(self._model) and all(
            map(runs_trusted_code, self._model.modules())
        )

    @functools.cached_property
    def _draws(self) -> bool:
        return self._samples or any(each.training for each in self._model.modules())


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
    return True


def _check(stock: Any, own: Any, /, *args: Any) -> Any:
    return stock(own, *args) if running.stop is None else running.stop.check(stock, own, *args)


def _finish(stock: Any, own: Any) -> Any:
    return stock(own) if running.stop is None else running.stop.finish()
