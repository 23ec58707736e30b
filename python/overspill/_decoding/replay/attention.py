"""The engine's attention for one new token, which needs no break in a graph.

Its sums have another order than PyTorch's. So it serves only passes whose products are the
engine's too, and serves those whether or not a layer is replayed.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._native import MOST_HEAD_WIDTH
from ..._pool import Handle
from ..._torch import dispatch, private
from ..._torch.interop import DTYPES
from ..._torch.patches import is_original

_BLOCKS_THAT_FILL_A_GPU, _MOST_STRETCHES = 1024, 16
# Options of transformers' own function that the kernel lacks.
_UNSUPPORTED = "dropout", "position_bias", "softcap", "output_attentions", "s_aux", "cache"


class _Serving(threading.local):
    handle: weakref.ref[Handle] | None = None


_serving = _Serving()
_threads: set[int] = set()
_lock = threading.Lock()


def is_own(handle: Handle, stream: int) -> bool:
    return handle.is_splitting(stream)


def call_with_own(handle: Handle, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Meanwhile transformers' "sdpa" leads here, unless it has been patched."""
    entries, outer = private.local_entries(ALL_ATTENTION_FUNCTIONS), _serving.handle
    try:
        with _lock:
            if ALL_ATTENTION_FUNCTIONS["sdpa"] is _stock() and "sdpa" not in entries:
                entries["sdpa"] = _choose
            _threads.add(threading.get_ident())
        _serving.handle = weakref.ref(handle)
        return forward(*args, **kwargs)
    finally:
        _serving.handle = outer
        with _lock:
            if outer is None:
                _threads.discard(threading.get_ident())
            if not _threads and entries.get("sdpa") is _choose:
                del entries["sdpa"]


def _stock() -> Any:
    function = sdpa_attention.sdpa_attention_forward
    return function if is_original(function, sdpa_attention, "sdpa_attention_forward") else None


def _choose(module: Any, *args: Any, **kwargs: Any) -> Any:
    if (handle := _serving.handle) is None:
        return sdpa_attention.sdpa_attention_forward(module, *args, **kwargs)
    return own_attention_forward(module, *args, handle=handle, **kwargs)


def own_attention_forward(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    handle: Any,
    **kwargs: Any,
) -> Any:
    if not can_attend(query, key, value, attention_mask, kwargs):
        stock = sdpa_attention.sdpa_attention_forward
        return stock(module, query, key, value, attention_mask, **kwargs)
    address, count = dispatch.address, key.shape[2] - 1
    past = address(key), address(value), *key.stride()[:2], count, *mask_words(attention_mask)
    newest = key[:, :, count:], value[:, :, count:]
    engine: Any = handle() if isinstance(handle, weakref.ref) else handle
    return attend(engine, kwargs.get("scaling"), past, query, *newest), None


def can_attend(query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> bool:
    tensors = query, key, value
    if not all(type(each) is torch.Tensor and each.dim() == 4 for each in tensors):
        return False
    sequences, heads, tokens, width = query.shape
    return bool(
        tokens == 1
        and query.dtype in DTYPES
        and all((t.dtype, t.device, t.stride(3)) == (query.dtype, query.device, 1) for t in tensors)
        and (key.shape, key.stride()) == (value.shape, value.stride())
        and (len(key), key.shape[3]) == (sequences, width)
        and 0 < width <= MOST_HEAD_WIDTH
        and key.numel() > 0 == heads % key.shape[1]
        and (key.stride(2) == width or key.shape[2] == 1)
        and is_plain_mask(mask, sequences, key.shape[2], query.device)
        and all(_is_off(options.get(name)) for name in _UNSUPPORTED)
        and private.operators_are_stock()
        and functional.scaled_dot_product_attention is private.stock_attention
        and not (private.takes_derivatives() or torch.is_autocast_enabled(query.device.type))
    )


def _is_off(option: object) -> bool:
    return option is None or (isinstance(option, int | float) and not option)


def is_plain_mask(mask: Any, sequences: int, tokens: int, device: torch.device) -> bool:
    return mask is None or (
        type(mask) is torch.Tensor
        and mask.shape == (sequences, 1, 1, tokens)
        and (mask.dtype, mask.device) == (torch.bool, device)
        and (mask.stride(3) == 1 or tokens == 1)
    )


def mask_words(mask: torch.Tensor | None) -> tuple[int, int]:
    return (0, 0) if mask is None else (dispatch.address(mask), mask.stride(0))


def attend(
    handle: Handle,
    scale: float | None,
    past: tuple[int, ...] | int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> torch.Tensor:
    """`past` is the words of the engine's PastTokens, or where the kernel will find them."""
    sequences, heads, _, width = query.shape
    stretches = min(-(-_BLOCKS_THAT_FILL_A_GPU // (sequences * heads)), _MOST_STRETCHES)
    partial = query.new_empty((sequences * heads * stretches, width + 2), dtype=torch.float32)
    output = query.new_empty((sequences, 1, heads, width))
    handle.attend(
        DTYPES[query.dtype],
        [(dispatch.address(each), *each.stride()[:2]) for each in (query, key, value)],
        past,
        (sequences, heads, heads // key.shape[1], width, stretches),
        width**-0.5 if scale is None else scale,
        dispatch.address(partial),
        dispatch.address(output),
        private.current_stream(query.device),
    )
    return output
