"""Passes of a few tokens on a GPU, in which the host's cores multiply by what lives in RAM."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._native import MOST_SPLIT_TOKENS
from .._pool import Handle
from .._torch import private
from .._torch.override import override_within
from .neurons import SparseStep
from .overlap import Overlap
from .split_lookup import SplitLookup
from .split_products import SplitLinear, takes_own_products


class SplitPasses:
    """Wraps the forward method of a whole model."""

    def __init__(
        self, model: nn.Module, linears: Iterable[nn.Linear], handle: Handle, device: torch.device
    ) -> None:
        self._unwrapped = weakref.WeakSet[nn.Module](linears)
        self._unwrapped.update(each for each in model.modules() if type(each) is nn.Embedding)
        self._device = device
        self._overlap = Overlap(model, handle)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._suits(args, kwargs):
            return forward(*args, **kwargs)
        plans_attention, result = _plans_attention(), None
        try:
            try:
                self._begin(plans_attention, kwargs.get("attention_mask"))
                result = forward(*args, **kwargs)
                return result
            finally:
                self._end(plans_attention, result)
        except KeyboardInterrupt:
            self._end(plans_attention, None)  # It may have cut the first call short.
            raise

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _suits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        is_few = 0 < _tokens_in(args, kwargs) <= MOST_SPLIT_TOKENS
        if not (suits := is_few and takes_own_products() and not private.in_backward()):
            self._overlap.end_left_pass()
        return suits

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, plans_attention: bool, mask: Any) -> None:
        if not self._overlap.begin_pass(private.current_stream(self._device), mask):
            return
        if plans_attention:
            torch.backends.cuda.enable_cudnn_sdp(False)
        # Layers are wrapped only now, since that slows every call and ends a compiler's graph.
        while self._unwrapped:
            layer = self._unwrapped.pop()
            kind = SplitLinear if isinstance(layer, nn.Linear) else SplitLookup
            override_within(layer, "forward", kind(layer), SparseStep)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, plans_attention: bool, result: Any) -> None:
        if plans_attention:
            torch.backends.cuda.enable_cudnn_sdp(True)
        self._overlap.end_pass(result)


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
