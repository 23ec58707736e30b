"""Passes of a few tokens on a GPU, in which the host's cores multiply by what lives in RAM."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from .._base.patching import wrap
from .._native import MOST_SPLIT_TOKENS
from .._pool import Handle
from .._torch import private
from .._torch.override import override_within
from .neurons import SparseStep
from .split_lookup import SplitLookup
from .split_products import SplitLinear, takes_own_products


class _Generating(threading.local):
    is_on = False
    has_left_a_pass = False


class SplitPasses:
    """Wraps the forward method of a whole model."""

    def __init__(
        self, model: nn.Module, linears: Iterable[nn.Linear], handle: Handle, device: torch.device
    ) -> None:
        self._unwrapped = weakref.WeakSet[nn.Module](linears)
        self._unwrapped.update(each for each in model.modules() if type(each) is nn.Embedding)
        self._handle = handle
        self._device = device
        self._generating = _Generating()
        _passes_of[id(model)] = self
        weakref.finalize(model, _passes_of.pop, id(model), None)
        _wrap_generate()

    def generate(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Around transformers' method. Python then queues a token's choice while the GPU is busy.

        A pass that fails still raises before its token is streamed or returned.
        """
        # A streamer could be among further arguments, and a custom loop may want the real one.
        is_on = len(args) <= 3 and kwargs.get("custom_generate") is None
        if is_on and (streamer := kwargs.get("streamer")) is not None:
            kwargs["streamer"] = _CheckedStreamer(streamer, self._check_last_pass)
        outer = self._generating.is_on
        try:
            self._generating.is_on = is_on
            return stock(*args, **kwargs)
        finally:
            self._generating.is_on = outer
            self._check_last_pass()

    def _check_last_pass(self) -> None:
        if self._generating.has_left_a_pass:
            self._generating.has_left_a_pass = False
            self._handle.end_split()

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._suits(args, kwargs):
            return forward(*args, **kwargs)
        plans_attention = _plans_attention()
        try:
            try:
                self._begin(plans_attention)
                return forward(*args, **kwargs)
            finally:
                self._end(plans_attention)
        except KeyboardInterrupt:
            self._end(plans_attention)  # It may have cut the first call short.
            raise

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _suits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            0 < _tokens_in(args, kwargs) <= MOST_SPLIT_TOKENS
            and takes_own_products()
            and not private.in_backward()
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, plans_attention: bool) -> None:
        self._check_last_pass()
        if not self._handle.begin_split(private.current_stream(self._device)):
            return
        if plans_attention:
            torch.backends.cuda.enable_cudnn_sdp(False)
        # Layers are wrapped only now, since that slows every call and ends a compiler's graph.
        while self._unwrapped:
            layer = self._unwrapped.pop()
            kind = SplitLinear if isinstance(layer, nn.Linear) else SplitLookup
            override_within(layer, "forward", kind(layer), SparseStep)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, plans_attention: bool) -> None:
        if plans_attention:
            torch.backends.cuda.enable_cudnn_sdp(True)
        if self._generating.is_on:
            self._generating.has_left_a_pass = True
            self._handle.leave_split()
        else:
            self._handle.end_split()


# By the model's `id`.
_passes_of = weakref.WeakValueDictionary[int, SplitPasses]()


@functools.cache
def _wrap_generate() -> None:
    """In the class, so that `model.generate` is still a method that keeps its model alive."""
    with_gradients = getattr(GenerationMixin.generate, "__wrapped__", GenerationMixin.generate)
    wrap(GenerationMixin, "generate", _generate)
    vars(GenerationMixin.generate)["__wrapped__"] = with_gradients


def _generate(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (passes := _passes_of.get(id(model))) is None:
        return stock(model, *args, **kwargs)
    return passes.generate(stock, model, *args, **kwargs)


class _CheckedStreamer:
    def __init__(self, streamer: Any, check: Callable[[], None]) -> None:
        self._streamer, self._check = streamer, check

    def put(self, value: Any) -> Any:
        self._check()
        return self._streamer.put(value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _plans_attention() -> bool:
    """cuDNN's takes longer to plan for each new length than a token takes. It may be required."""
    backends = torch.backends.cuda
    return bool(backends.cudnn_sdp_enabled() and backends.math_sdp_enabled())


def _tokens_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    ids = *args[:1], kwargs.get("input_ids"), kwargs.get("decoder_input_ids")
    counts = [each.numel() for each in ids if isinstance(each, torch.Tensor)]
    if isinstance(vectors := kwargs.get("inputs_embeds"), torch.Tensor):
        counts.append(vectors.shape[:-1].numel())
    return max(counts, default=0)
