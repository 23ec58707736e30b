"""Finding out whether a model keeps apart the sequences that share a row."""

from typing import Any

import torch

from .trial import logits_and_influence, run_trial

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
    return run_trial(model, tokens, _FIRST + _SECOND, _try)


def _try(model: Any, row: torch.Tensor) -> bool:
    def logits(tokens: torch.Tensor, *lengths: int) -> torch.Tensor:
        inputs = {"input_ids": tokens}
        if lengths:
            inputs["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None].to(
                row.device
            )
        values: torch.Tensor = model(**inputs, use_cache=False).logits[0, -_SECOND:].float()
        return values - values.mean(-1, keepdim=True)

    def differs(actual: torch.Tensor, fraction: float) -> bool:
        return not (actual - alone).norm() <= fraction * alone.norm()

    rounding = max(torch.finfo(model.dtype).eps, 1e-4)
    with torch.no_grad():
        alone = logits(row[:, _FIRST:])
        # Some models count their positions from another number than 0.
        if differs(logits(row[:, _FIRST:], _SECOND), rounding):
            return False

    # Rounding in 16 bits could hide a small leak in the logits. A gradient is exactly zero.
    packed, gradient = logits_and_influence(model, lambda: logits(row, _FIRST, _SECOND))
    by_token = gradient.reshape(_FIRST + _SECOND, -1)
    leaks, responds = by_token[:_FIRST].any(), by_token[_FIRST:].any()
    return bool(responds and not leaks) and not differs(packed, 10 * rounding)
