"""Telling whether a script still has the array that it gave to `torch.from_numpy`.

PyTorch has no call that leads from a storage to its array, which only the storage's deleter knows.
So this reads the deleter, and trusts it only if it is the same as that of a known sample.
"""

import ctypes
import functools
import sys
import weakref
from typing import Any

import numpy as np
import torch

from . import private

# Words of `c10::StorageImpl`, and of the context that holds its deleter's closure.
_DATA, _DELETER, _CONTEXT = 2, 3, 4
_ARRAY, _CLOSURE = 1, 4
# Arrays under storages that are views of another array, by their id.
_views = weakref.WeakValueDictionary[int, Any]()


def is_array_kept(tensor: torch.Tensor) -> bool:
    if (array := _array_under(private.storage_identity(tensor))) is None:
        return False
    if sys.getrefcount(array) > 3:  # The storage's, this function's and the call's.
        return True
    if not isinstance(base := array.base, np.ndarray):
        return False
    _views[id(array)] = array
    lent = [id(view.base) for view in _views.values()].count(id(base))
    return sys.getrefcount(base) > lent + 2


def _array_under(storage: int) -> Any:
    deleter, closure = _marks_of_an_array()
    if _word(storage, _DELETER) != deleter:
        return None
    context = _word(storage, _CONTEXT)
    if _word(context, _CLOSURE) != closure:
        return None
    return ctypes.cast(_word(context, _ARRAY), ctypes.py_object).value


@functools.cache
def _marks_of_an_array() -> tuple[int | None, int | None]:
    sample = torch.from_numpy(array := np.zeros(1))
    storage = private.storage_identity(sample)
    if _word(storage, _DATA) == array.ctypes.data:
        context = _word(storage, _CONTEXT)
        if _word(context, _ARRAY) == id(array):
            return _word(storage, _DELETER), _word(context, _CLOSURE)
    return None, None


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + index * ctypes.sizeof(ctypes.c_size_t)).value
