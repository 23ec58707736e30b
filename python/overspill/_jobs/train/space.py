"""The space that a run's output and checkpoints take. The model may be on the meta device."""

from typing import Any

import torch

from ..._files.encoded import encoded_of
from ..._models.decoded_copy import saved_bytes
from ..._tensors.optimizer_state import likes_of_sections
from .settings import TrainSettings

_SHORT_RUN_STEPS = 100  # Such a run may well end before its first hourly checkpoint.


def output_bytes(model: Any, settings: TrainSettings) -> int:
    """Of the weights that are written at the end. Writing them takes up to twice as much."""
    if settings.merge:
        return saved_bytes(model)
    return sum(p.nbytes for p in model.parameters() if p.requires_grad)


def checkpoint_bytes(model: Any, settings: TrainSettings) -> int:
    moments_dtype = getattr(torch, settings.moments_dtype.value)
    total = 0
    for parameter in model.parameters():
        if parameter.requires_grad:
            like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            state = likes_of_sections(like, moments_dtype).values()
            total += like.nbytes + sum(each.nbytes for each in state)
        elif settings.random_weights and encoded_of(parameter) is None:
            total += parameter.nbytes
    return total


def relies_on_checkpoints(settings: TrainSettings, steps: int) -> bool:
    every = settings.save_every
    return steps > _SHORT_RUN_STEPS if every is None else 0 < every <= steps


def needed_with_checkpoints(model: Any, settings: TrainSettings, steps: int, kept: int) -> int:
    """For `steps` more, beyond the `kept` checkpoints that exist."""
    every, size = settings.save_every, checkpoint_bytes(model, settings)
    planned = steps if every is None else steps // every if every else 0
    # The new one is written beside those that are kept.
    more = max(1, min(planned, settings.keep + 1 - kept))
    return max(more * size, (more - 1) * size + 2 * output_bytes(model, settings))
