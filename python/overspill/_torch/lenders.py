"""Telling whether a script still has what it gave to `from_numpy`, `frombuffer` or `from_dlpack`.

PyTorch has no call that leads from a storage to its lender, which only the storage's deleter knows.
So this reads the deleter, and trusts it only if it is the same as that of a known sample.
"""

import ctypes
import functools
import gc
import itertools
import mmap
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from . import private

# Words of `c10::StorageImpl`, and of the context that holds its deleter's closure.
_DATA, _DELETER, _CONTEXT = 2, 3, 4
_CAPTURED, _CLOSURE = 1, 4
# Words of DLPack's two structures that give the producer's context. Its deleter is in the next.
_VERSIONED, _UNVERSIONED = 1, 6
# Each storage's chain of lenders, as the ids of a borrower and of what that refers to.
_loans = weakref.WeakKeyDictionary[torch.UntypedStorage, set[tuple[int, int]]]()
_is_written_through = weakref.WeakKeyDictionary[mmap.mmap, bool]()
_engines_deleter: list[int] = []


class _Marks(NamedTuple):
    deleter: int | None
    of_objects: set[int]  # The closures that have captured a Python object.
    of_dlpack: dict[int, int]  # Those that have captured a structure, and its kind.
    numpys_deleters: set[int]


_UNKNOWN = _Marks(None, set(), {}, set())


def is_lender_kept(tensor: torch.Tensor) -> bool:
    """Also true of memory from a library whose references cannot be counted."""
    storage, marks = private.storage_identity(tensor), _marks()
    if _word(storage, _DELETER) != marks.deleter:
        return False
    lender, closure = _closure_of(storage)
    if closure in marks.of_dlpack:
        lender, deleter = _producer_of(lender, marks.of_dlpack[closure])
        if deleter not in marks.numpys_deleters:
            return deleter not in _engines_deleter
    elif closure not in marks.of_objects:
        return False
    chain = [storage, *_lenders_from(lender)]
    _loans[tensor.untyped_storage()] = set(itertools.pairwise(chain))
    return any(map(_is_kept, chain[1:]))


def note_engines_memory(tensor: torch.Tensor) -> None:
    """It arrives by DLPack too, and only tensors can reach it."""
    if not _engines_deleter:
        structure, closure = _closure_of(private.storage_identity(tensor))
        kind = _marks().of_dlpack.get(closure)
        _engines_deleter.append(0 if kind is None else _producer_of(structure, kind)[1])


def is_engines_memory(tensor: torch.Tensor) -> bool:
    storage, marks = private.storage_identity(tensor), _marks()
    if _word(storage, _DELETER) != marks.deleter:
        return False
    structure, closure = _closure_of(storage)
    kind = marks.of_dlpack.get(closure)
    return kind is not None and _producer_of(structure, kind)[1] in _engines_deleter


def _lenders_from(address: int) -> Iterator[int]:
    """An array may be a view of another, that of a memoryview, and so on."""
    lender = _object_at(address)
    while lender is not None:
        yield id(lender)
        if isinstance(lender, np.memmap) and isinstance(lender.base, mmap.mmap):
            lender = None  # It and its views have private references to their mapping.
        elif isinstance(lender, np.ndarray):
            lender = lender.base
        elif isinstance(lender, memoryview):
            (shared_by_slices,) = gc.get_referents(lender)
            yield id(shared_by_slices)
            lender = next(iter(gc.get_referents(shared_by_slices)), None)
        else:
            lender = None


def _is_kept(address: int) -> bool:
    lender = _object_at(address)
    if isinstance(lender, torch.Tensor) and private.users_of_storage(lender) > 1:
        return True
    if isinstance(lender, np.memmap) and lender.mode in ("r+", "w+"):  # Its file follows it.
        return True
    if isinstance(lender, mmap.mmap) and _writes_through(lender):
        return True
    others = sys.getrefcount(lender) - 3  # Less one borrower's, this function's and the call's.
    loans = set().union(*_loans.values()) if others > 0 else ()
    return others > 0 and others >= sum(lent == address for _, lent in loans)


def _writes_through(mapping: mmap.mmap) -> bool:
    """To a file or to other processes. Only the kernel remembers how it was made."""
    if mapping not in _is_written_through:
        start = 0 if mapping.closed else np.frombuffer(mapping, np.uint8).ctypes.data
        lines = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
        spans = (each[0].split(b"-") for each in lines if each[1][1::2] == b"ws")
        _is_written_through[mapping] = any(int(a, 16) <= start < int(b, 16) for a, b in spans)
    return _is_written_through[mapping]


@functools.cache
def _marks() -> _Marks:
    array = np.zeros(1)
    samples = (
        torch.from_numpy(array),
        torch.frombuffer(array, dtype=torch.float64),
        torch.from_dlpack(array),
        torch.from_dlpack(array.__dlpack__()),
    )
    storages = [private.storage_identity(each) for each in samples]
    deleters = {_word(each, _DELETER) for each in storages}
    if len(deleters) > 1 or any(_word(each, _DATA) != array.ctypes.data for each in storages):
        return _UNKNOWN
    found = [_closure_of(each) for each in storages]
    if any(captured != id(array) for captured, _ in found[:2]):
        return _UNKNOWN
    marks = _Marks(deleters.pop(), {closure for _, closure in found[:2]}, {}, set())
    for structure, closure in found[2:]:
        # One that has no version begins with the address of the values.
        kind = _UNVERSIONED if _word(structure, 0) == array.ctypes.data else _VERSIONED
        marks.of_dlpack[closure] = kind
        context, deleter = _producer_of(structure, kind)
        if context == id(array):
            marks.numpys_deleters.add(deleter)
    return marks


def _closure_of(storage: int) -> tuple[int, int]:
    """What the deleter has captured, and its code."""
    context = _word(storage, _CONTEXT)
    return _word(context, _CAPTURED), _word(context, _CLOSURE)


def _producer_of(structure: int, kind: int) -> tuple[int, int]:
    """Its context and its deleter."""
    return _word(structure, kind), _word(structure, kind + 1)


def _object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


def _word(address: int, index: int) -> int:
    return ctypes.c_size_t.from_address(address + index * ctypes.sizeof(ctypes.c_size_t)).value
