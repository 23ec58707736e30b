"""Finding out whether a model's predictions depend on what follows them in the row."""

from typing import Any

import torch

from .trial import logits_and_influence, run_trial

_LENGTH = 8
_ROUNDING = 1e-4


def depends_on_later_tokens(model: Any, tokens: torch.Tensor) -> bool:
    """Whether a trial shows that it sees them, or counts them. `tokens` are any few that it takes.

    Gradients and random state are left as they were.
    """
    # Its dependence on the row's length is real, but can be smaller than rounding.
    if model.config.model_type == "prophetnet":
        return True
    return run_trial(model, tokens, _LENGTH, _try)


def _try(model: Any, row: torch.Tensor) -> bool:
    half = _LENGTH // 2

    def first_logits(tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=tokens, use_cache=False).logits[0, :half]
        return logits.float()

    # Logits differ by rounding from one input to another. This gradient is zero.
    logits, gradient = logits_and_influence(model, lambda: first_logits(row))
    by_token = gradient.float().reshape(-1, gradient.shape[-1])
    if by_token[-half:].norm() > _ROUNDING * by_token[:-half].norm():
        return True
    if model.dtype != torch.float32:  # In 16 bits, rounding alone can choose other experts.
        return False
    with torch.no_grad():
        return bool((first_logits(row[:, :half]) - logits).norm() > 100 * _ROUNDING * logits.norm())
