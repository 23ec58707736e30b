"""Finding out whether a model's predictions can see the tokens that they are to predict."""

from typing import Any

import torch

from .._native import Error

_LENGTH = 8
_ROUNDING = 1e-4


def sees_later_tokens(model: Any, tokens: torch.Tensor) -> bool:
    """Whether a trial shows that it does. `tokens` are any few that it takes.

    Gradients and random state are left as they were.
    """
    row = tokens.repeat(_LENGTH)[None, :_LENGTH]
    was_training = model.training
    try:
        with torch.random.fork_rng([row.device] if row.is_cuda else []):
            return _try(model.eval(), row)
    except (torch.OutOfMemoryError, Error):
        raise
    except Exception:  # A model that cannot be tried this way may still train.
        return False
    finally:
        model.train(was_training)


def _try(model: Any, row: torch.Tensor) -> bool:
    embedded: list[torch.Tensor] = []

    def watch(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    half = _LENGTH // 2
    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        logits = model(input_ids=row, use_cache=False).logits[0, :half].float()
        # Logits differ by rounding from one input to another. This gradient is zero.
        (gradient,) = torch.autograd.grad(logits.norm(), embedded[:1])
    by_token = gradient.float().reshape(-1, gradient.shape[-1])
    return bool(by_token[-half:].norm() > _ROUNDING * by_token[:-half].norm())
