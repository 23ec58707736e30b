"""Looking for an address among the objects that some code can reach."""

import collections
import ctypes
import gc
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS = 4096
_MOST_WORDS = 2**16  # In a table of addresses.
_CTYPES = ctypes.c_void_p.__mro__[-2]
_CODE = type, types.ModuleType, types.FunctionType, types.CodeType, types.FrameType


def holds_address(roots: Iterable[object], wanted: range) -> bool:
    """As a plain number, or in a ctypes object, a tensor or an array. The nearest come first."""
    waiting, seen = collections.deque(roots), {id(sys.modules)}
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(each := waiting.popleft()) in seen:
            continue
        seen.add(id(each))
        if any(word in wanted for word in _words_of(each)):
            return True
        if not issubclass(type(each), (*_CODE, torch.Tensor)):
            waiting += gc.get_referents(each)[:_MOST_OBJECTS]
    return False


def _words_of(thing: Any) -> list[int]:
    kind = type(thing)
    if kind is int or issubclass(kind, np.int64 | np.uint64):
        return [int(thing)]
    if issubclass(kind, _CTYPES):
        size = min(ctypes.sizeof(thing) // 8, _MOST_WORDS)
        return [ctypes.addressof(thing), *(ctypes.c_uint64 * size).from_buffer(thing)]
    if kind is np.ndarray:
        is_table = thing.dtype in (np.int64, np.uint64) and thing.size <= _MOST_WORDS
        return [thing.ctypes.data, *(thing.ravel().tolist() if is_table else ())]
    if kind is torch.Tensor and thing.dtype in (torch.int64, torch.uint64):
        is_table = thing.layout == torch.strided and not (thing.is_meta or thing.is_nested)
        return thing.flatten().tolist() if is_table and thing.numel() <= _MOST_WORDS else []
    return []
