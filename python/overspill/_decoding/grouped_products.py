"""A prompt's products with many encoded experts at a time, on a GPU.

One expert's take the GPU less time than Python takes to ask for them.
"""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch.nn import functional

from .._tensors.encoded import EncodedWeight, Fetched
from .._torch import interop, private

# The most that is decoded at once. Each piece costs Python about a fifth of a millisecond.
_PIECE_BYTES = 192 << 20


def suit(weight: EncodedWeight, inputs: torch.Tensor) -> bool:
    return (
        inputs.is_cuda
        and inputs.dtype == weight.like.dtype
        and _matrices_per_piece(weight) > 0
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"))
    )


def _matrices_per_piece(weight: EncodedWeight) -> int:
    return _PIECE_BYTES // (weight.form.rows * weight.form.columns * weight.like.itemsize)


def multiply(
    weight: EncodedWeight, matrices: Sequence[Fetched], inputs: torch.Tensor, counts: list[int]
) -> torch.Tensor:
    """Each matrix takes its count of the rows of `inputs`, in turn."""
    form, step = weight.form, _matrices_per_piece(weight)
    decoded = inputs.new_empty((min(step, len(matrices)), form.rows, form.columns))
    start, parts = 0, []
    for first in range(0, len(matrices), step):
        floats = weight.decode_matrices(matrices[first : first + step], decoded)
        own = counts[first : first + step]
        parts += _products(inputs[start : (start := start + sum(own))], floats, own)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _products(
    inputs: torch.Tensor, matrices: torch.Tensor, counts: list[int]
) -> list[torch.Tensor]:
    is_aligned = all(size % 8 == 0 for size in matrices.shape[1:])
    if not (inputs.dtype == torch.bfloat16 and is_aligned and _has_grouped_kernel(inputs.device)):
        return list(map(private.stock_linear, inputs.split(counts), matrices.unbind()))
    ends = torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=interop.CPU)
    ends = ends.to(inputs.device, non_blocking=True)
    return [functional.grouped_mm(inputs, matrices.mT, offs=ends)]


@functools.cache
def _has_grouped_kernel(device: torch.device) -> bool:
    """On other cards PyTorch loops over the groups, and waits for the GPU to learn their sizes."""
    return torch.cuda.get_device_capability(device)[0] == 9
