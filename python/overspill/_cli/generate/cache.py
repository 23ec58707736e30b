"""Keeping the keys and values of one turn for the next."""

from typing import Any

from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..._hf.prefix import shared_length


class KeptCache:
    def __init__(self) -> None:
        self._cache: Any = None
        self._tokens: list[int] = []
        self._name = ""

    def keep(self, outputs: Any, tokens: list[int]) -> None:
        """Recurrent state is not kept, since not all models can add several tokens to it."""
        # transformers is renaming it.
        self._name = "cache" if "cache" in outputs else "past_key_values"
        cache = outputs.get(self._name)
        plain = type(cache) is DynamicCache and all(
            type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers
        )
        if plain:
            self._cache, self._tokens = cache, tokens[: cache.get_seq_length()]

    def take(self, prompt: list[int]) -> dict[str, Any]:
        """Arguments for `generate` that spare it the start of `prompt` that it has seen before.

        That may end early: a template can rewrite a reply, and text can be tokenized anew.
        """
        cache, self._cache = self._cache, None
        shared = shared_length(self._tokens, prompt[:-1])
        if cache is None or shared == 0:
            return {}
        if surplus := cache.get_seq_length() - shared:
            # A sliding window has dropped what it would have to go back to.
            if any(cache.is_sliding):
                return {}
            cache.crop(-surplus)
        return {self._name: cache}
