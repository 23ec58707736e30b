"""The mean loss over the tokens that count, however micro-batches and ranks share them."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch

from ..._ranks import roles
from ..data.batches import Batch, share_of


def accumulate(model: Any, micro_batches: Sequence[Batch], scale: float = 1.0) -> float:
    """Leaves the gradient of the loss times `scale`, and returns the loss."""
    targets = sum(batch.targets for batch in micro_batches)
    total = torch.zeros((), device=model.device)
    for batch in micro_batches:
        own, count = _own_rows(batch)
        loss = _mean_loss(model, own) * (count / targets)
        (loss * (scale * roles.count())).backward()  # The ranks' gradients are averaged.
        total += loss.detach()
    return sum(roles.collect(total.item()))


@torch.no_grad()
def evaluate(model: Any, batches: Iterable[Batch]) -> float:
    total, targets = 0.0, 0
    model.eval()
    for batch in batches:
        own, count = _own_rows(batch)
        total += _mean_loss(model, own).item() * count
        targets += batch.targets
    model.train()
    return sum(roles.collect(total)) / targets


def _own_rows(batch: Batch) -> tuple[Batch, int]:
    """And how many of their tokens count. A rank with none runs another's, to stay in step."""
    own = share_of(batch, roles.rank(), roles.count())
    if own is not None:
        return own, own.targets
    return share_of(batch, 0, len(batch.tokens)) or batch, 0


def _mean_loss(model: Any, batch: Batch) -> torch.Tensor:
    given = {"input_ids": batch.tokens, "labels": batch.labels, "position_ids": batch.positions}
    inputs = {name: value.to(model.device) for name, value in given.items() if value is not None}
    # With a cache or an attention mask, transformers would not look for packed sequences.
    outputs = model(**inputs, use_cache=False)
    if outputs.logits is None:
        return cast(torch.Tensor, outputs.loss)
    # The model has a loss of its own, and some of those, such as BART's, do not shift the labels.
    logits = outputs.logits[:, :-1].flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:].flatten())
