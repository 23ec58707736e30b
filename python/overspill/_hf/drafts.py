"""Pairing a model with a small one that guesses its tokens."""

from typing import Any

import torch.nn.functional as F


def draft_arguments(model: Any, tokenizer: Any, draft: Any, draft_tokenizer: Any) -> dict[str, Any]:
    """For the model's `generate`, which also needs its own `tokenizer`."""
    own, wanted = draft.config.get_text_config(), model.config.get_text_config().vocab_size
    if own.vocab_size != wanted:
        words, draft_words = tokenizer.get_vocab().items(), draft_tokenizer.get_vocab().items()
        if not (words <= draft_words or draft_words <= words):
            # Sampling follows the order of these, which is otherwise new in each call.
            in_order = dict(sorted(draft_words))
            draft_tokenizer.get_vocab = in_order.copy
            return {"assistant_model": draft, "assistant_tokenizer": draft_tokenizer}
        # Sizes of one family pad their tables differently. transformers would take that for two
        # tokenizers, translate each guess, and fail when it samples.
        _seem_to_have(draft, wanted, own.vocab_size)
        own.vocab_size = wanted
    return {"assistant_model": draft}


def _seem_to_have(draft: Any, wanted: int, rows: int) -> None:
    """It never guesses a token that it lacks, and reads one as its last."""
    draft.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: (inputs[0].clamp(max=rows - 1), *inputs[1:])
    )
    draft.get_output_embeddings().register_forward_hook(
        lambda _, __, scores: F.pad(scores, (0, wanted - rows), value=-float("inf"))
    )
