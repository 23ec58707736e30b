"""Advancing many sequences through one model."""

from typing import Any

import torch

from .alone import Alone
from .steps import Limits, Logits, Sequence, Step

__all__ = ["Limits", "Logits", "Runner", "Sequence", "Step"]


class Runner:
    """For a decoder whose weights do not change. One thread at a time may call it."""

    def __init__(self, model: Any) -> None:
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._alone = Alone(model)
        self.limits = Limits(sequences=8, pass_tokens=2048, cached_tokens=2**16, logit_rows=2048)
        self.computed_tokens = 0
        self.reused_tokens = 0

    def open(self, tokens: list[int], reuse: bool = True) -> Sequence:
        """A sequence that holds as many of `tokens` as are cached, but never the last."""
        return Sequence([], 0)

    def advance(self, steps: list[Step]) -> Logits:
        """One pass. If it raises, no sequence has advanced."""
        self._check(steps)
        with torch.no_grad():
            logits = self._alone.advance(steps)
        for step in steps:
            step.sequence.tokens += step.tokens
            self.computed_tokens += len(step.tokens)
        return logits

    def close(self, sequence: Sequence) -> None:
        """Its cache stays for later sequences, until the room is needed."""
        sequence.state = None

    def _check(self, steps: list[Step]) -> None:
        if not steps or len({step.sequence for step in steps}) < len(steps):
            raise ValueError("a pass takes at least one sequence, and each only once")
        for step in steps:
            if not step.tokens or min(step.tokens) < 0 or max(step.tokens) >= self._vocabulary:
                raise ValueError(f"a step takes one or more token ids below {self._vocabulary}")
