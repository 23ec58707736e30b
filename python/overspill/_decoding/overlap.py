"""Under transformers' `generate`, Python leaves a split pass and goes on while the GPU ends it."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import DynamicCache, GenerationMixin

from .._base.patching import wrap
from .._pool import Handle
from .._torch import private
from .late_stop import LateStop, can_be_late, running, wrap_stop_check


class _Thread(threading.local):
    is_generating = False
    has_left_a_pass = False


class Overlap:
    """Begins and ends a model's split passes. One that fails raises before its token is given."""

    def __init__(self, model: nn.Module, handle: Handle) -> None:
        self._handle = handle
        self._thread = _Thread()
        _overlap_of[id(model)] = self
        weakref.finalize(model, _overlap_of.pop, id(model), None)
        _wrap_generate()

    def begin_pass(self, stream: int, mask: Any) -> bool:
        """Returns whether it is split."""
        if running.stop is not None:
            running.stop.note_mask(mask)
        if self._thread.has_left_a_pass and self._handle.resume_split(stream):
            return True
        self.end_left_pass()
        return self._handle.begin_split(stream)

    def end_pass(self, result: Any) -> None:
        if not self._thread.is_generating:
            self._handle.end_split()
            return
        self._thread.has_left_a_pass = True
        self._handle.leave_split()
        if running.stop is not None and self._handle.is_finishing_split():
            running.stop.note_left_pass(result, self._handle.pool.device)

    def end_left_pass(self) -> None:
        if self._thread.has_left_a_pass:
            self._thread.has_left_a_pass = False
            self._handle.end_split()

    def generate(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A streamer could be among further arguments, and a custom loop may want the real one.
        is_on = len(args) <= 3 and kwargs.get("custom_generate") is None
        if is_on and (streamer := kwargs.get("streamer")) is not None:
            kwargs["streamer"] = _CheckedStreamer(streamer, self._raise_if_failed)
        outer = self._thread.is_generating
        try:
            self._thread.is_generating = is_on
            return stock(*args, **kwargs)
        finally:
            self._thread.is_generating = outer
            self.end_left_pass()

    def stop_late(self, model: Any, options: dict[str, Any]) -> LateStop | None:
        """For the loop that has these options, which it changes."""
        config, criteria = options.get("generation_config"), options.get("stopping_criteria")
        cache = next((each for each in options.values() if type(each) is DynamicCache), None)
        if (
            not (self._thread.is_generating and wrap_stop_check())
            or not can_be_late(_CheckedStreamer.within(options.get("streamer")))
            or config is None
            or criteria is None
            or cache is None
            or config.is_assistant
            or options.get("synced_gpus")
        ):
            return None
        stop = LateStop(model, config, cache, options.get("attention_mask"), criteria)
        options["logits_processor"] = functools.partial(stop.process, options["logits_processor"])
        options["stopping_criteria"] = stop.criteria
        return stop

    def _raise_if_failed(self) -> None:
        if not self._handle.is_finishing_split():
            self.end_left_pass()


class _CheckedStreamer:
    def __init__(self, streamer: Any, check: Callable[[], None]) -> None:
        self._streamer, self._check = streamer, check

    @staticmethod
    def within(streamer: Any) -> Any:
        return streamer._streamer if type(streamer) is _CheckedStreamer else streamer

    def put(self, value: Any) -> Any:
        self._check()
        return self._streamer.put(value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)


# By the model's `id`.
_overlap_of = weakref.WeakValueDictionary[int, Overlap]()


@functools.cache
def _wrap_generate() -> None:
    """In the class, so that `model.generate` is still a method that keeps its model alive."""
    with_gradients = getattr(GenerationMixin.generate, "__wrapped__", GenerationMixin.generate)
    wrap(GenerationMixin, "generate", _generate)
    vars(GenerationMixin.generate)["__wrapped__"] = with_gradients
    wrap(GenerationMixin, private.SAMPLING_LOOP, _sample)


def _generate(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (overlap := _overlap_of.get(id(model))) is None:
        return stock(model, *args, **kwargs)
    return overlap.generate(stock, model, *args, **kwargs)


def _sample(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    overlap, outer = _overlap_of.get(id(model)), running.stop
    try:
        running.stop = None if overlap is None else overlap.stop_late(model, kwargs)
        return stock(model, *args, **kwargs)
    except Exception:
        if running.stop is not None and running.stop is not outer:
            running.stop.stream_pending()  # It was chosen before the pass that failed.
        raise
    finally:
        running.stop = outer
