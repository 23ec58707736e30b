"""Pairing a model with a small one that guesses its tokens."""

import functools
from typing import Any

import torch.nn.functional as F
from transformers.cache_utils import DynamicCache, LinearAttentionCacheLayerMixin

from ..._base.errors import first_line
from ..._models.cutting import adapts_each_token_alone
from ..._models.rope import frequencies_at
from ..._native import FormatError
from .foreign_guesses import MOST_GUESSES, ForeignGuesses
from .kept_cache import CACHE_ARGUMENT, holds_keys_and_values

# Arguments for `generate` that turn off the guessing that a model's own settings can ask for.
NO_GUESSES = dict.fromkeys(["prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"])
# By `model_type`, those whose recurrent state is known to survive a wrong guess. Mamba's does not.
RECURRENT_ARCHITECTURES = frozenset({"lfm2", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"})


def obstacle_to_guessing(model: Any) -> str | None:
    """What keeps it from taking several tokens in a pass, and then taking some of them back."""
    if not adapts_each_token_alone(model):
        return "adapter cannot take several tokens in a pass"
    if model.generation_config.guidance_scale not in (None, 1):
        return "guidance_scale needs one token at a time"
    config = model.config.get_text_config(decoder=True)
    if (
        getattr(model, "_is_stateful", False)
        or not model._supports_default_dynamic_cache()
        or (config.model_type not in RECURRENT_ARCHITECTURES and _may_be_recurrent(config))
    ):
        return "kind of cache cannot take back a wrong guess"
    return None


def has_steady_frequencies(model: Any, shortest: int, longest: int) -> bool:
    """A pass gives all its tokens the RoPE of its last, which must then be that of each."""
    config = model.config.get_text_config()
    first = frequencies_at(config, shortest)
    return first is not None and first == frequencies_at(config, longest)


def draft_arguments(model: Any, tokenizer: Any, draft: Any, draft_tokenizer: Any) -> dict[str, Any]:
    """For the model's `generate`. Empty if the two have encoders and different tokenizers."""
    own, wanted = draft.config.get_text_config(), model.config.get_text_config().vocab_size
    if not draft.config.is_encoder_decoder and holds_keys_and_values(DynamicCache(config=own)):
        _keep_whole_windows(draft)
    if own.vocab_size != wanted:
        words, draft_words = tokenizer.get_vocab().items(), draft_tokenizer.get_vocab().items()
        if not (words <= draft_words or draft_words <= words):
            if draft.config.is_encoder_decoder:
                return {}
            ForeignGuesses(model, tokenizer, draft, draft_tokenizer)
            return {"prompt_lookup_num_tokens": MOST_GUESSES}
        # Sizes of one family pad their tables differently. transformers would take that for two
        # tokenizers, translate each guess, and fail when it samples.
        _seem_to_have(draft, wanted, own.vocab_size)
        own.vocab_size = wanted
    return {"assistant_model": draft}


def _may_be_recurrent(config: Any) -> bool:
    try:
        layers = DynamicCache(config=config).layers
    except (AttributeError, KeyError):
        return True  # The model makes a cache of its own design.
    except (TypeError, ValueError) as error:
        raise FormatError(
            f"the model's config.json has a damaged sliding_window: {first_line(error)}"
        ) from error
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)


def _keep_whole_windows(draft: Any) -> None:
    """A cache that drops what has left a sliding window cannot go back over several passes."""
    generate = draft.generate

    @functools.wraps(generate)
    def with_a_whole_cache(**arguments: Any) -> Any:
        if arguments.get(CACHE_ARGUMENT) is None:
            arguments[CACHE_ARGUMENT] = DynamicCache()
        return generate(**arguments)

    draft.generate = with_a_whole_cache


def _seem_to_have(draft: Any, wanted: int, rows: int) -> None:
    """It never guesses a token that it lacks, and reads one as its last."""
    draft.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: (inputs[0].clamp(max=rows - 1), *inputs[1:])
    )
    draft.get_output_embeddings().register_forward_hook(
        lambda _, __, scores: F.pad(scores, (0, wanted - rows), value=-float("inf"))
    )
