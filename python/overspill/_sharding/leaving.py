"""Ending a rank's process without waiting for ranks that may never answer.

Destroying an NCCL group waits for the other ranks, and so does freeing a Gloo group with work under
way. Python does not tell an exit handler the exit status, so no way out may count on them.
"""

import atexit
import contextlib
import ctypes
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

_COLLECTIVE_WAIT_SECONDS = 5.0
_GPU_WAIT_SECONDS = 30.0

unfinished: weakref.WeakSet[Any] = weakref.WeakSet()  # Of `Collective`.
_groups: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # Whether NCCL's.
_has_failed = False


def adopt(group: Any) -> None:
    """Takes charge of ending a group that overspill has made."""
    _groups[group] = "cuda:nccl" in distributed.get_backend_config(group)


def adopt_default_group() -> None:
    adopt(distributed.group.WORLD)


def note_failure() -> None:
    global _has_failed
    _has_failed = True


@atexit.register
def _leave() -> None:
    # One that ends while Python shuts down aborts Gloo's thread.
    collectives = list(unfinished)
    ended = _wait(lambda: all(t.work.is_completed() for t in collectives), _COLLECTIVE_WAIT_SECONDS)
    is_orderly = ended and not _has_failed and not hasattr(sys, "last_value")
    groups = dict(_groups)
    default = distributed.group.WORLD if groups else None
    with_nccl = [group for group, is_nccl in groups.items() if is_nccl and default is not None]
    if with_nccl and is_orderly and torch.cuda.is_initialized():
        _wait_for_the_gpu()
    for group in reversed(with_nccl):
        with contextlib.suppress(RuntimeError):
            group.abort()
    if not is_orderly:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((groups, collectives)))  # Never to be freed.
    elif default is not None and default in groups and not with_nccl:
        distributed.destroy_process_group()


def _wait_for_the_gpu() -> None:
    """The other ranks may still need the script's last collective."""
    with contextlib.suppress(RuntimeError):
        _wait(torch.cuda.current_stream().query, _GPU_WAIT_SECONDS)


def _wait(is_over: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(RuntimeError):
        while time.monotonic() < deadline:
            if is_over():
                return True
            time.sleep(0.002)
    return False
