"""Finding a gradient that would ruin the weights."""

import math
from collections.abc import Sequence

import torch

from .._tensors.gradient import Gradient
from .._tensors.stored import StoredTensor


def all_finite(gradients: Sequence[torch.Tensor]) -> bool:
    """Those in an engine answer from the norm that it keeps, and move no data."""
    plain = []
    for gradient in gradients:
        holder = gradient.holder if isinstance(gradient, StoredTensor) else None
        if isinstance(holder, Gradient):
            if not holder.norm() <= torch.finfo(torch.float32).max:
                return False
        elif (values := gradient.coalesce().values() if gradient.is_sparse else gradient).numel():
            plain.append(values)
    return not plain or bool(torch.nn.utils.get_total_norm(plain, math.inf).isfinite())
