"""Noticing when PyTorch runs out of GPU memory."""

import contextlib
import functools
import warnings
from typing import Any

import torch

from . import private

_times_run_out = 0


def times_run_out() -> int:
    return _times_run_out


def note_running_out() -> None:
    global _times_run_out
    _times_run_out += 1


def _notice(*_: Any) -> None:
    note_running_out()
    # Called inside PyTorch's allocator, which should raise its own error and not this one.
    with contextlib.suppress(Warning):
        warnings.warn(
            "GPU memory ran out. Activations come on top of overspill's gpu budget: lower gpu, "
            "use a smaller batch, or turn on gradient checkpointing.",
            stacklevel=2,
        )


@functools.cache
def watch() -> None:
    """Other allocators take no observer, so with them only a forward pass's errors are seen."""
    if torch.cuda.get_allocator_backend() == "native":
        private.on_gpu_out_of_memory(_notice)
