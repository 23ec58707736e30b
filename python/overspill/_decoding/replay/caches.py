"""What a replay may assume of transformers' caches, and letting a graph add to one itself."""

import weakref
from typing import Any

import torch
from transformers import Cache, cache_utils

from ..._torch import dispatch, private
from ..._torch.patches import is_original
from .attention import is_plain_mask, mask_words

PAST_WORDS = 7  # Of the engine's PastTokens.
_LEAST_SPARE_TOKENS = 128


def _stock_update(kind: Any) -> object:
    return kind.update if is_original(kind.update, kind, "update") else None


_UPDATE, _DYNAMIC_UPDATE = _stock_update(Cache), _stock_update(cache_utils.DynamicLayer)
_COPYING_UPDATES = (
    _DYNAMIC_UPDATE,
    _stock_update(cache_utils.DynamicSlidingWindowLayer),
    _stock_update(cache_utils.StaticLayer),
)


def update_cache(cache: Cache, /, *args: Any, **kwargs: Any) -> Any:
    return cache.update(*args, **kwargs)


def update_with_copies(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unless the cache is known to keep none of the tensors that it is given."""
    if len(args) < 3 or _update_of_layer(cache, args[2]) not in _COPYING_UPDATES:
        args, kwargs = private.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    return cache.update(*args, **kwargs)


def _update_of_layer(cache: Any, index: Any) -> object:
    """The function in which the cache's own is known to end, or else False."""
    try:
        return cache.update.__func__ is _UPDATE and cache.layers[index].update.__func__
    except (AttributeError, LookupError, TypeError):
        return False


class GrowingLayer:
    """Does the work of `DynamicLayer.update`, but leaves the new token for a kernel to write.

    The layer's keys and values become views of tensors that have room to spare. Only the newest
    views are ever extended, so nothing that an older one shows is overwritten.
    """

    def __init__(self, index: int, shape: tuple[int, ...], like: torch.Tensor) -> None:
        """`shape` is that of one token's keys, and `like` has their dtype and device."""
        self._index, self._like = index, like
        self._sequences, self._heads, _, self._width = shape
        self._newest: tuple[Any, Any] = type(None), type(None)  # Weak references to the views.
        self._capacity = 0

    def suits(self, cache: Any, mask: Any) -> bool:
        if _update_of_layer(cache, self._index) is not _DYNAMIC_UPDATE or cache.offloading:
            return False
        layer, like = cache.layers[self._index], self._like
        count = _tokens_in(layer)
        if count and not self._is_newest(layer):
            expected = (self._sequences, self._heads, count, self._width), like.dtype, like.device
            if any((t.shape, t.dtype, t.device) != expected for t in (layer.keys, layer.values)):
                return False
        return mask is None or is_plain_mask(mask, self._sequences, count + 1, like.device)

    def extend(self, cache: Any, mask: Any) -> tuple[int, ...]:
        """Returns the words that tell the kernel of the past tokens."""
        layer = cache.layers[self._index]
        count, keys, values = _tokens_in(layer), layer.keys, layer.values
        if not (0 < count < self._capacity and self._is_newest(layer)):
            if not layer.is_initialized:
                layer.lazy_initialization(self._like, self._like)
            self._newest = type(None), type(None)
            self._capacity = count + max(_LEAST_SPARE_TOKENS, count // 8)
            keys, values = self._with_room(keys, count), self._with_room(values, count)
        shape, strides = (self._sequences, self._heads, count + 1, self._width), keys.stride()
        keys, values = keys.as_strided(shape, strides), values.as_strided(shape, strides)
        self._newest = weakref.ref(keys), weakref.ref(values)
        layer.keys, layer.values = keys, values
        addresses = dispatch.address(keys), dispatch.address(values)
        return (*addresses, strides[0], strides[1], count, *mask_words(mask))

    def _is_newest(self, layer: Any) -> bool:
        return layer.keys is self._newest[0]() and layer.values is self._newest[1]()

    def _with_room(self, past: torch.Tensor, count: int) -> torch.Tensor:
        # Zeros, since saving a view saves all that is behind it.
        room = self._like.new_zeros((self._sequences, self._heads, self._capacity, self._width))
        if count:
            room[:, :, :count] = past
        return room


def _tokens_in(layer: Any) -> int:
    return layer.keys.shape[-2] if layer.is_initialized and layer.keys.numel() else 0
