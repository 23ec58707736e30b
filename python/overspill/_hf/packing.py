"""Finding out whether a model keeps apart the sequences that share a row."""

from typing import Any

import torch

from .._native import Error

_FIRST, _SECOND = 7, 9  # The lengths of the two sequences that are tried.


def keeps_sequences_apart(model: Any, tokens: torch.Tensor, width: int) -> bool:
    """Whether positions that start again give a sequence the logits that it has alone.

    Recurrent and convolutional layers carry state across, and some attention ignores the positions,
    so this is tried on the model itself. `tokens` are any few that it takes, and `width` is the
    length of the real rows. Gradients and random state are left as they were.
    """
    # These chunks are counted from the start of the row, and are longer than the trial.
    if (getattr(model.config.get_text_config(), "attention_chunk_size", None) or width) < width:
        return False
    row = tokens.repeat(_FIRST + _SECOND)[None, : _FIRST + _SECOND]
    was_training = model.training
    try:
        with torch.random.fork_rng([row.device] if row.is_cuda else []):
            return _try(model.eval(), row)
    except (torch.OutOfMemoryError, Error):
        raise
    except Exception:  # Each model that cannot take such a row has its own way of saying so.
        return False
    finally:
        model.train(was_training)


def _try(model: Any, row: torch.Tensor) -> bool:
    def logits(tokens: torch.Tensor, *lengths: int) -> torch.Tensor:
        inputs = {"input_ids": tokens}
        if lengths:
            inputs["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None].to(
                row.device
            )
        values: torch.Tensor = model(**inputs, use_cache=False).logits[0, -_SECOND:].float()
        return values - values.mean(-1, keepdim=True)

    def differs(actual: torch.Tensor, share: float) -> bool:
        return not (actual - alone).norm() <= share * alone.norm()

    rounding = max(torch.finfo(model.dtype).eps, 1e-4)
    with torch.no_grad():
        alone = logits(row[:, _FIRST:])
        # Some models count their positions from another number than 0.
        if differs(logits(row[:, _FIRST:], _SECOND), rounding):
            return False

    embedded: list[torch.Tensor] = []

    def watch(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        packed = logits(row, _FIRST, _SECOND)
        # Rounding in 16 bits could hide a small leak in the logits. A gradient is exactly zero.
        (gradient,) = torch.autograd.grad(packed.norm(), embedded[:1])
    by_token = gradient.reshape(_FIRST + _SECOND, -1)
    leaks, responds = by_token[:_FIRST].any(), by_token[_FIRST:].any()
    return bool(responds and not leaks) and not differs(packed.detach(), 10 * rounding)
