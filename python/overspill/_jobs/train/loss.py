"""The mean loss over the tokens that count, however micro-batches and ranks share them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch

from ..._data.batches import Batch, in_parts, rows_of_rank, without_padding
from ..._models.rope import length_that_changes_positions
from ..._sharding import roles


def accumulate(model: Any, micro_batches: Sequence[Batch], scale: float = 1.0) -> float:
    """Leaves the gradient of the loss times `scale`, and returns the loss."""
    targets = sum(batch.targets for batch in micro_batches)
    total = torch.zeros((), device=model.device)
    for own, count in (part for batch in micro_batches for part in _own_parts(model, batch)):
        loss = _mean_loss(model, own) * (count / targets)
        (loss * (scale * roles.count())).backward()  # The ranks' gradients are averaged.
        total += loss.detach()
    return sum(roles.collect(total.item()))


@torch.no_grad()
def evaluate(model: Any, batches: Iterable[Batch]) -> float:
    total, targets = 0.0, 0
    model.eval()
    for batch in batches:
        total += sum(_mean_loss(model, own).item() * n for own, n in _own_parts(model, batch))
        targets += batch.targets
    model.train()
    return sum(roles.collect(total)) / targets


def _own_parts(model: Any, batch: Batch) -> Iterator[tuple[Batch, int]]:
    """All this rank's rows at once, unless padding a short one to the longest would change it."""
    if batch.tokens.shape[1] <= (length_that_changes_positions(model.config) or math.inf):
        yield _own_rows(batch)
        return
    for own, count in map(_own_rows, in_parts(batch, roles.count())):
        yield without_padding(own), count


def _own_rows(batch: Batch) -> tuple[Batch, int]:
    """And how many of their tokens count. A rank with none runs another's, to stay in step."""
    own = rows_of_rank(batch, roles.rank(), roles.count())
    if own is not None:
        return own, own.targets
    return rows_of_rank(batch, 0, len(batch.tokens)) or batch, 0


def _mean_loss(model: Any, batch: Batch) -> torch.Tensor:
    given = {"input_ids": batch.tokens, "labels": batch.labels, "position_ids": batch.positions}
    inputs = {name: value.to(model.device) for name, value in given.items() if value is not None}
    # The routers' balancing loss would count padding, and change with the rows' other sequences.
    balances = getattr(model.config.get_text_config(), "output_router_logits", False)
    options = {"output_router_logits": False} if balances else {}
    # With a cache or an attention mask, transformers would not look for packed sequences.
    outputs = model(**inputs, **options, use_cache=False)
    if outputs.logits is None:
        return cast(torch.Tensor, outputs.loss)
    # The model has a loss of its own, and some of those, such as BART's, do not shift the labels.
    logits = outputs.logits[:, :-1].flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1:].flatten())
