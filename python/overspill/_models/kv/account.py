"""Counting one of transformers' caches in a pool, and spilling the layers that do not fit."""

import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._native import KvCache, KvTensors
from ..._pool import OpenPool
from .spilled import SPILLED_KINDS, spill

# A layer that is being read back or lengthened is in memory twice.
_COPIES_OF_A_LAYER = 2


class Pass(NamedTuple):
    sequences: int
    tokens: int  # Of each, once it has ended.
    hidden_bytes: int
    row_bytes: int  # A guess at one token's in a layer that is still empty.


class Account:
    """It lives as long as its cache, and does not keep that alive."""

    def __init__(self, pool: OpenPool) -> None:
        self._tensors = KvTensors(pool)
        self._cache_for = functools.cache(lambda row_bytes: KvCache(pool, [row_bytes], False))
        # What room has been found for: so many sequences of up to so many tokens, in these layers.
        self._sequences = self._tokens = 0
        self._kinds: list[type] = []
        self._sizes: list[tuple[int, int]] = []  # The bytes of a token, and the most tokens.
        self._working_bytes = 0
        self._fixed_bytes = 0  # Of layers that cannot spill, such as recurrent and static ones.

    def make_room(self, layers: list[Any], coming: Pass, staying: Sequence[Any] = ()) -> None:
        """The layers in `staying` are only counted."""
        has_room = coming.sequences == self._sequences and coming.tokens <= self._tokens
        if not has_room or list(map(type, layers)) != self._kinds:
            # Replay keeps an eighth spare behind a layer's tensors.
            ample = coming.tokens + coming.tokens // 8
            is_measured = self._kinds and all(getattr(x, "is_initialized", True) for x in layers)
            fixed = (*staying, *(each for each in layers if type(each) not in SPILLED_KINDS))
            self._fixed_bytes = sum(map(tensor_bytes, fixed))
            self._fit(layers, coming._replace(tokens=ample))
            self._sequences, self._tokens = coming.sequences, ample if is_measured else 0
            self._kinds = list(map(type, layers))
        held = sum(size * min(coming.tokens, most) for size, most in self._sizes)
        self._tensors.hold(held + self._fixed_bytes, self._working_bytes)

    def _fit(self, layers: list[Any], coming: Pass) -> None:
        sizes = {
            index: (coming.sequences * (_row_bytes(each) or coming.row_bytes), _most_tokens(each))
            for index, each in enumerate(layers)
            if type(each) in SPILLED_KINDS
        }
        needs = {index: size * min(coming.tokens, most) for index, (size, most) in sizes.items()}
        excess = sum(needs.values()) + self._fixed_bytes
        excess -= self._tensors.ask(excess)
        if excess > 0 and needs:
            self._working_bytes = _COPIES_OF_A_LAYER * max(needs.values()) + coming.hidden_bytes
            excess += self._working_bytes
        for index in sorted(needs, key=lambda index: (needs[index], index), reverse=True):
            if excess > 0 and spill(layers[index], self._cache_for):
                excess -= needs[index]
                del sizes[index]
        self._sizes = list(sizes.values())


_accounts: weakref.WeakKeyDictionary[Any, Account] = weakref.WeakKeyDictionary()


def account_of(cache: Any, pool: OpenPool) -> Account:
    if (account := _accounts.get(cache)) is None:
        account = _accounts[cache] = Account(pool)
    return account


def tensor_bytes(layer: Any) -> int:
    """Of all that a layer of any kind holds in memory."""
    held = (x.values() if isinstance(x, dict) else [x] for x in vars(layer).values())
    return sum(x.nbytes for each in held for x in each if isinstance(x, torch.Tensor) and x.dim())


def _row_bytes(layer: Any) -> int:
    if not layer.is_initialized or layer.keys.dim() < 3 or not layer.keys.numel():
        return 0
    rows = len(layer.keys) * layer.keys.shape[-2]
    return int(layer.keys.nbytes + layer.values.nbytes) // int(rows)


def _most_tokens(layer: Any) -> int:
    return getattr(layer, "sliding_window", sys.maxsize)
