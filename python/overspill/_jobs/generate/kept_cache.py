"""Keeping the keys and values of one reply for the next, where that is known to change nothing.

A kept entry must be what a pass over the whole new prompt would compute. That holds if all of
these do, and anything that is not listed computes its prompt again:

- The architecture is one of `cutting.ARCHITECTURES`, with causal attention.
- Its adapters treat each token by itself.
- `generate` decodes one token at a time, after one pass over the prompt.
- The cache is plain keys and values, with no recurrent state.
- The rotary frequencies were those of the new prompt all along.
- No sliding window has dropped a token that the new prompt goes back to.
"""

from typing import Any

from transformers.cache_utils import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

from ..._models.chat.prefix import shared_length
from ..._models.cutting import can_be_cut
from ..._models.kv.spilled import SPILLED_KINDS
from ..._models.rope import frequencies_at

# Of `generate`, and in what it returns. transformers is renaming it.
CACHE_ARGUMENT = (
    "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
)


def holds_keys_and_values(cache: Any) -> bool:
    """And nothing else, such as a recurrent state."""
    kinds = *SPILLED_KINDS, *SPILLED_KINDS.values()
    return type(cache) is DynamicCache and all(type(each) in kinds for each in cache.layers)


class KeptCache:
    """For one model, whose weights do not change, and one text at a time."""

    def __init__(self, model: Any, draft: Any = None) -> None:
        self._config = model.config.get_text_config()
        settings = model.generation_config
        self._is_allowed = (
            can_be_cut(model)
            and settings.get_generation_mode(draft) in ("greedy_search", "sample")
            and not (settings.prefill_chunk_size or settings.token_healing)
        )
        self._arguments: dict[str, Any] = {}
        self._tokens: list[int] = []

    def keep(self, outputs: Any, prompt: list[int]) -> None:
        """`outputs` is the dictionary that `generate` returned for `prompt`."""
        self._arguments = {}
        cache = outputs.get(CACHE_ARGUMENT)
        if self._is_allowed and holds_keys_and_values(cache):
            self._tokens = outputs.sequences[0, : cache.get_seq_length()].tolist()
            if self._has_frequencies_of(prompt):
                self._arguments = {CACHE_ARGUMENT: cache}

    def take(self, prompt: list[int]) -> dict[str, Any]:
        """Arguments for `generate` that spare it the start of `prompt` that it has seen before.

        That may end early: a template can rewrite a reply, and text can be tokenized anew.
        """
        arguments, self._arguments = self._arguments, {}
        shared = shared_length(self._tokens, prompt[:-1])
        if not arguments or shared == 0 or not self._has_frequencies_of(prompt):
            return {}
        (cache,) = arguments.values()
        if surplus := len(self._tokens) - shared:
            windows = [layer.sliding_window for layer in cache.layers if layer.is_sliding]
            if any(window <= len(self._tokens) for window in windows):
                return {}
            cache.crop(-surplus)
        return arguments

    def _has_frequencies_of(self, prompt: list[int]) -> bool:
        last = frequencies_at(self._config, len(self._tokens))
        return last is not None and last == frequencies_at(self._config, len(prompt))
