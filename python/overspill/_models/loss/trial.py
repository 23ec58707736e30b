"""Trying a model on one short row, to learn which tokens its logits depend on."""

from collections.abc import Callable
from typing import Any

import torch

from ..._native import Error


def run_trial(
    model: Any, tokens: torch.Tensor, length: int, trial: Callable[[Any, torch.Tensor], bool]
) -> bool:
    """What `trial` says of the model on a row made of `tokens`, or False if it cannot run so.

    The model's mode and the random state are left as they were.
    """
    row = tokens.repeat(length)[None, :length]
    was_training = model.training
    try:
        with torch.random.fork_rng([row.device] if row.is_cuda else []):
            return trial(model.eval(), row)
    except (torch.OutOfMemoryError, Error):
        raise
    except Exception:  # Each model that cannot take such a row has its own way of saying so.
        return False
    finally:
        model.train(was_training)


def logits_and_influence(
    model: Any, compute: Callable[[], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits that `compute` gives, and the gradient of their norm at the embedded tokens."""
    embedded: list[torch.Tensor] = []

    def watch(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        logits = compute()
        (gradient,) = torch.autograd.grad(logits.norm(), embedded[:1])
    return logits.detach(), gradient
