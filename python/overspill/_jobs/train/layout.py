"""Deciding whether sequences may share a row. Neither that nor padding may change the loss."""

import heapq
from typing import Any

import torch

from ..._base.console import say
from ..._data.corpus import Corpus
from ..._data.encoding import unmarked
from ..._models.loss.causality import depends_on_later_tokens
from ..._models.loss.packing import keeps_sequences_apart
from ..._native import Error
from .settings import TrainSettings


def may_pack(model: Any, corpus: Corpus, width: int, settings: TrainSettings) -> bool:
    """Raises if even padding would change the loss."""
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        say("The routers' balancing loss is left out, since padding and packing would change it.")
    tokens = torch.from_numpy(unmarked(corpus.sample[0])).to(model.device, torch.long)
    lengths = (stop - start for start, stop in corpus.spans())
    # The trial costs passes over the weights, which are wasted if no two sequences fit a row.
    if settings.packing and len(corpus) > 1 and sum(heapq.nsmallest(2, lengths)) <= width:
        if keeps_sequences_apart(model, tokens, width):
            return True  # So it has the masks of a causal model.
        say(
            "This model would not keep packed examples apart, so each gets a padded row of its own."
        )
    if depends_on_later_tokens(model, tokens):
        raise Error(
            f"{settings.model} ({model.config.model_type}) is not causal: its predictions change "
            "with later tokens or padding, so its loss would mean nothing. Choose a causal "
            "language model, or use overspill.load from Python."
        )
    return False
