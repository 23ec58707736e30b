"""The engine's kernels for PyTorch's own tensors, which need no pool."""

import functools

import torch

from .._native import TrainingKernels
from .interop import DTYPES

_open = functools.cache(TrainingKernels.open)


def kernels_for(operand: torch.Tensor) -> TrainingKernels | None:
    """None unless it is on a GPU, and has values of a dtype that they take."""
    suits = operand.is_cuda and operand.dtype in DTYPES and operand.numel() > 0
    return _open(operand.device.index) if suits else None
