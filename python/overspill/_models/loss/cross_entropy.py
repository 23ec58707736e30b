"""Summed cross-entropy in fp32. On a GPU it makes no fp32 copy of the logits."""

from typing import Any

import torch
from torch.nn import functional

from ..._native import TrainingKernels
from ..._torch import private
from ..._torch.interop import DTYPES
from ..._torch.training_kernels import kernels_for


def _in_pytorch(logits: torch.Tensor, targets: torch.Tensor, ignored: int) -> torch.Tensor:
    return functional.cross_entropy(logits.float(), targets, ignore_index=ignored, reduction="sum")


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        logits: torch.Tensor,
        targets: torch.Tensor,
        ignored: int,
        kernels: TrainingKernels,
    ) -> torch.Tensor:
        normalizers = logits.new_empty((len(logits), 2), dtype=torch.float32)
        kernels.normalize(*_operands(logits, normalizers))
        context.save_for_backward(logits, targets, normalizers)
        context.settings = ignored, kernels
        counts = targets != ignored
        chosen = logits.gather(1, (targets * counts).unsqueeze(1)).squeeze(1).float()
        largest, log_sum = normalizers.unbind(1)
        return torch.where(counts, largest - chosen + log_sum, 0).sum()

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        logits, targets, normalizers = context.saved_tensors
        ignored, kernels = context.settings
        if torch.is_grad_enabled():  # The gradient is to be differentiated in turn.
            loss = _in_pytorch(logits, targets, ignored)
            return *torch.autograd.grad(loss, logits, scale, create_graph=True), None, None, None
        scales = torch.where(targets != ignored, scale, 0)
        gradient = torch.empty_like(logits)
        addresses = targets.data_ptr(), scales.data_ptr(), gradient.data_ptr()
        kernels.differentiate(*_operands(logits, normalizers), *addresses)
        return gradient, None, None, None


def _operands(logits: torch.Tensor, normalizers: torch.Tensor) -> tuple[Any, ...]:
    stream = private.current_stream(logits.device)
    return stream, DTYPES[logits.dtype], *logits.shape, logits.data_ptr(), normalizers.data_ptr()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor, ignored: int) -> torch.Tensor:
    """`logits` has a row for each target."""
    if (kernels := kernels_for(logits)) is None:
        return _in_pytorch(logits, targets, ignored)
    loss: torch.Tensor = FusedCrossEntropy.apply(
        logits.contiguous(), targets.long().contiguous(), ignored, kernels
    )
    return loss
