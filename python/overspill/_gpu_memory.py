"""Noticing when PyTorch runs out of GPU memory."""

import contextlib
import functools
import warnings
from typing import Any

from . import _torch_private as private

_times_run_out = 0


def times_run_out() -> int:
    return _times_run_out


def _notice(*_: Any) -> None:
    global _times_run_out
    _times_run_out += 1
    # Called inside PyTorch's allocator, which should raise its own error and not this one.
    with contextlib.suppress(Warning):
        warnings.warn(
            "GPU memory ran out. Activations come on top of overspill's gpu budget: lower gpu, "
            "use a smaller batch, or turn on gradient checkpointing.",
            stacklevel=2,
        )


@functools.cache
def watch() -> None:
    private.on_gpu_out_of_memory(_notice)
