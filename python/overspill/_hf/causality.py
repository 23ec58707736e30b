"""Finding out whether a model's predictions can see the tokens that they are to predict."""

from typing import Any

import torch

from .trial import logits_and_influence, run_trial

_LENGTH = 8
_ROUNDING = 1e-4


def sees_later_tokens(model: Any, tokens: torch.Tensor) -> bool:
    """Whether a trial shows that it does. `tokens` are any few that it takes.

    Gradients and random state are left as they were.
    """
    return run_trial(model, tokens, _LENGTH, _try)


def _try(model: Any, row: torch.Tensor) -> bool:
    half = _LENGTH // 2
    # Logits differ by rounding from one input to another. This gradient is zero.
    _, gradient = logits_and_influence(
        model, lambda: model(input_ids=row, use_cache=False).logits[0, :half].float()
    )
    by_token = gradient.float().reshape(-1, gradient.shape[-1])
    return bool(by_token[-half:].norm() > _ROUNDING * by_token[:-half].norm())
