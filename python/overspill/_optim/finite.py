"""Finding a gradient that would ruin the weights."""

import math
from collections.abc import Sequence

import torch

from .._tensors.gradient import Gradient
from .._tensors.stored import StoredTensor


def all_finite(gradients: Sequence[torch.Tensor]) -> bool:
    """Those in the engine answer from the norm that it keeps, and move no data."""
    plain = []
    for gradient in gradients:
        holder = gradient.holder if isinstance(gradient, StoredTensor) else None
        if isinstance(holder, Gradient):
            holder.pull()
            if not _is_finite(holder, gradient):
                return False
        elif (values := gradient.coalesce().values() if gradient.is_sparse else gradient).numel():
            plain.append(values)
    return not plain or bool(torch.nn.utils.get_total_norm(plain, math.inf).isfinite())


def _is_finite(holder: Gradient, gradient: torch.Tensor) -> bool:
    norm = holder.norm()
    if norm <= torch.finfo(torch.float32).max:
        return True
    # The squares of large finite values overflow too. Those of fp16 cannot.
    return not (math.isnan(norm) or gradient.dtype == torch.float16) and holder.is_finite()
