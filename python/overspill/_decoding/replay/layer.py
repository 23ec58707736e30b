"""Deciding, at each call of a decoder layer, whether to replay it, record it or just run it."""

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import Cache

from ..._runtime.runtime import Runtime
from ..._torch import cast_cache, dispatch, opaque, private
from ..._torch.override import override
from . import attention
from .graphs import graphs_for
from .program import Refusal, reason_for
from .recording import Attempt, Circumstances, Recording, Replayer, idle_hooks, placement_of

MOST_TOKENS = 16
_MOST_RECORDINGS = 8  # For each layer: one for each shape of its inputs.
# A recording takes about as long as this many replays save.
_REPLAYS_THAT_PAY = 32
# `generate` changes some settings for its first pass, and then changes them back.
_MOST_TIMES_OUTDATED = 2
_NOT_REPLAYED = object()


def replay_layers(model: nn.Module, runtime: Runtime) -> None:
    dispatch.count_registered_kernels()
    replayer = Replayer(runtime, graphs_for(runtime.device))
    for name, layer in _layers_of(model, ""):
        runtime.not_replayed[name] = None
        override(layer, "forward", ReplayedLayer(name, layer, replayer))


def _layers_of(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _layers_of(child, f"{prefix}{name}.")


class ReplayedLayer:
    """Wraps a layer's forward method. A replay gives the same bits as the method would."""

    def __init__(self, name: str, layer: nn.Module, replayer: Replayer) -> None:
        self._name = name
        self._layer = weakref.ref(layer)
        self._replayer = replayer
        self._recordings: list[Recording] = []
        self._misses = collections.Counter[torch.Size]()
        self._patience = 2  # How often a shape must come before it is recorded.

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() or dispatch.compiler_callback()):
            hidden = args[0] if args else kwargs.get("hidden_states")
            if type(hidden) is torch.Tensor and hidden.dim() >= 3 and not hidden.is_nested:
                shape = hidden.shape
                if 0 < hidden.numel() <= MOST_TOKENS * shape[-1]:
                    return self._few_tokens(forward, shape, args, kwargs)
        return forward(*args, **kwargs)

    def _few_tokens(self, forward: Any, shape: torch.Size, args: Any, kwargs: Any) -> Any:
        replayer = self._replayer
        if opaque.listening.listener is not None or private.in_backward():
            return forward(*args, **kwargs)
        if not private.operators_are_stock() or private.transforms_functions():
            self._note("a mode or a patch is watching PyTorch's operators", args, kwargs)
            return forward(*args, **kwargs)
        now = replayer.circumstances()
        if is_free := replayer.lock.acquire(blocking=False):
            try:
                if (result := self._replay(now, args, kwargs)) is not _NOT_REPLAYED:
                    return result
            finally:
                replayer.lock.release()
        if attention.is_own(handle := replayer.runtime.handle, now.stream):
            forward = functools.partial(attention.call_with_own, handle, forward)
        if is_free and _has_cache(args, kwargs):
            self._misses[shape] += 1
            if self._misses[shape] >= self._patience:
                return self._record(forward, args, kwargs)
        return forward(*args, **kwargs)

    def _replay(self, now: Circumstances, args: Any, kwargs: Any) -> Any:
        runtime, layer = self._replayer.runtime, self._layer()
        for recording in self._recordings:
            if layer is None or recording.circumstances != now:
                continue
            if (arguments := recording.arguments_of(args, kwargs, runtime.device)) is None:
                continue
            if recording.is_current(layer):
                break
            recording.times_outdated += 1
            if recording.times_outdated >= _MOST_TIMES_OUTDATED:
                self._drop(recording)
        else:
            return _NOT_REPLAYED
        if recording.hooks and any(collects() for collects in recording.hooks):
            return _NOT_REPLAYED
        if (cache := cast_cache.in_use(runtime.device)) is not None:
            for weight in recording.weights:
                weight.note_use(cache)
            if any(weight.is_outdated_in(cache) for weight in recording.weights):
                return _NOT_REPLAYED
        runtime.begin_use()
        for weight in recording.weights:
            if weight.mirrors:
                weight.pull()
        holding = self._replayer.hold(recording.ids, self._name, now)
        try:
            if placement_of(holding) != recording.placement:
                self._drop(recording)
                return _NOT_REPLAYED
            # Writing a weight's mirror back ends a split pass, and its graphs would get no answer.
            if now.is_splitting and not runtime.handle.is_splitting(now.stream):
                return _NOT_REPLAYED
            recording.replays += 1
            recording.times_outdated = 0
            if recording.replays == _REPLAYS_THAT_PAY:
                self._patience = 2
            runtime.not_replayed[self._name] = ""
            return recording.run(*arguments)
        finally:
            holding.end()

    def _drop(self, recording: Recording) -> None:
        self._recordings = [each for each in self._recordings if each is not recording]
        self._replayer.runtime.not_replayed[self._name] = "it or its memory has been changed"

    def _note(self, reason: str, args: Any, kwargs: Any) -> None:
        if _has_cache(args, kwargs):
            self._replayer.runtime.not_replayed[self._name] = reason

    def _record(self, forward: Any, args: Any, kwargs: Any) -> Any:
        layer: Any = self._layer()
        try:
            if sys.getprofile() is not None:
                raise Refusal("a profiler was running when it was to be recorded")
            hooks = idle_hooks(layer)
            # What fails, or is soon out of date, is tried less and less often.
            self._misses.clear()
            self._patience *= 2
            attempt = Attempt(self._replayer, self._name, layer, args, kwargs)
        except Exception as error:
            self._note(reason_for(error), args, kwargs)
        else:
            result = attempt.observer.run(forward, args, kwargs)
            try:
                recording = attempt.finish(result, hooks)
                self._recordings = [recording, *self._recordings][:_MOST_RECORDINGS]
                self._note("", args, kwargs)
            except Exception as error:
                self._note(reason_for(error), args, kwargs)
            return result
        return forward(*args, **kwargs)


def _has_cache(args: Any, kwargs: Any) -> bool:
    return any(isinstance(each, Cache) for each in (*args, *kwargs.values()))
