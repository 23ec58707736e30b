"""Advancing sequences one at a time, each with the cache that its model makes for it."""

import inspect
from typing import Any

import torch
from transformers.generation.utils import ALL_CACHE_NAMES

from ..cutting import adapts_each_token_alone
from .steps import Logits, Step


class Alone:
    """It makes the calls that `generate` would, so it suits any state, such as Mamba's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._keeps_state = adapts_each_token_alone(model)
        self._cuts_logits = "logits_to_keep" in inspect.signature(self._inner.forward).parameters

    def advance(self, steps: list[Step]) -> Logits:
        try:
            rows = [self._logits(step) for step in steps]
        except BaseException:
            for step in steps:
                step.sequence.state = None  # It may be ahead of the tokens.
            raise
        every = {index: rows[index] for index, step in enumerate(steps) if step.every_position}
        return Logits(torch.stack([each[-1] for each in rows]), every)

    def _logits(self, step: Step) -> torch.Tensor:
        sequence, wanted = step.sequence, len(step.tokens) if step.every_position else 1
        ids = torch.tensor([sequence.tokens + step.tokens], device=self._model.device)
        arguments: dict[str, Any] = {"attention_mask": torch.ones_like(ids)}
        if self._cuts_logits:
            arguments["logits_to_keep"] = wanted
        if not self._keeps_state:
            outputs = self._model(input_ids=ids, **arguments)
        else:
            # A recurrent state can be continued by one token only.
            state = sequence.state if len(step.tokens) == 1 else None
            arguments = self._inner.prepare_inputs_for_generation(
                ids,
                next_sequence_length=1 if state else None,
                is_first_iteration=not state,
                use_cache=True,
                **arguments | (state or {}),
            )
            outputs = self._inner(**arguments, return_dict=True)
            sequence.state = {name: outputs[name] for name in ALL_CACHE_NAMES if name in outputs}
        logits: torch.Tensor = outputs.logits[0, -wanted:]
        return logits.clone()
