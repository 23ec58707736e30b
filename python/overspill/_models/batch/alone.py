"""Advancing sequences one at a time, each with the cache that its model makes for it."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation.utils import ALL_CACHE_NAMES

from ..cutting import adapts_each_token_alone, can_be_cut
from ..rope import frequencies_at
from .steps import Logits, Step


class Alone:
    """It makes the calls that `generate` would, so it suits any state, such as Mamba's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._keeps_state = adapts_each_token_alone(model)
        config = model.config.get_text_config()
        is_steady = frequencies_at(config, 1) == frequencies_at(config, 2**62) is not None
        self._is_cached = can_be_cut(model)  # A cache that it is given is counted in its pool.
        self._can_be_cut = self._is_cached and is_steady
        parameters = inspect.signature(self._inner.forward).parameters
        self._cuts_logits = "logits_to_keep" in parameters
        self._cache_name = next((name for name in ALL_CACHE_NAMES if name in parameters), "")
        # Dynamic RoPE remembers the longest pass, which may have been another sequence's.
        self._longest_passes = [
            (module, name)
            for module in model.modules()
            for name in vars(module)
            if name.endswith("max_seq_len_cached")
            and "dynamic" in str(vars(module).get("rope_type"))
        ]

    def state_of(self, cache: Any) -> dict[str, Any] | None:
        return None if cache is None else {self._cache_name: cache}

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
        for module, name in self._longest_passes:
            setattr(module, name, 0)
        if self._cuts_logits:
            arguments["logits_to_keep"] = wanted
        if not self._keeps_state:
            outputs = self._model(input_ids=ids, **arguments)
        else:
            # A recurrent state can be continued by one token only.
            state = sequence.state if len(step.tokens) == 1 or self._can_be_cut else None
            if not state and self._is_cached:
                arguments[self._cache_name] = DynamicCache(config=self._inner.config)
            arguments = self._inner.prepare_inputs_for_generation(
                ids,
                next_sequence_length=len(step.tokens) if state else None,
                is_first_iteration=not state,
                use_cache=True,
                **arguments | (state or {}),
            )
            outputs = self._inner(**arguments, return_dict=True)
            sequence.state = {name: outputs[name] for name in ALL_CACHE_NAMES if name in outputs}
        logits: torch.Tensor = outputs.logits[0, -wanted:]
        return logits.clone()
