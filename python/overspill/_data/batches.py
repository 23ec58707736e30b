"""Turning rows into a model's inputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .batch_rows import BatchRow
from .encoding import unmarked

IGNORED = -100  # The label that transformers leaves out of the loss.


class Batch(NamedTuple):
    tokens: torch.Tensor
    labels: torch.Tensor
    # They start again with each sequence, which is how transformers is told to keep those apart.
    # None if no row has more than one.
    positions: torch.Tensor | None

    @property
    def targets(self) -> int:
        """How many tokens are predicted."""
        return int((self.labels[:, 1:] != IGNORED).sum())


def rows_of_rank(batch: Batch, rank: int, ranks: int) -> Batch | None:
    """One rank's rows, or None if there are too few to go round."""
    return (
        _select(batch, slice(rank, None, ranks), slice(None)) if rank < len(batch.tokens) else None
    )


def in_parts(batch: Batch, rows: int) -> Iterator[Batch]:
    for start in range(0, len(batch.tokens), rows):
        yield _select(batch, slice(start, start + rows), slice(None))


def without_padding(batch: Batch) -> Batch:
    """As narrow as its longest row, since every sequence ends in a token that counts."""
    width = int((batch.labels != IGNORED).any(0).nonzero().max()) + 1
    return _select(batch, slice(None), slice(width))


def _select(batch: Batch, rows: slice, columns: slice) -> Batch:
    tokens, labels = (each[rows, columns].contiguous() for each in (batch.tokens, batch.labels))
    positions = None if batch.positions is None else batch.positions[rows, columns].contiguous()
    return Batch(tokens, labels, positions)


def collate(rows: Sequence[BatchRow]) -> Batch:
    """Pads on the right, which a causal model's earlier tokens cannot see, so it needs no mask."""
    width = max(sum(map(len, row)) for row in rows)
    tokens, positions = np.zeros((2, len(rows), width), np.int64)
    labels = np.full_like(tokens, IGNORED)
    for index, row in enumerate(rows):
        start = 0
        for sequence in row:
            stop = start + len(sequence)
            tokens[index, start:stop] = unmarked(sequence)
            # A sequence's first token must not be predicted from the one before it.
            labels[index, start + 1 : stop] = np.where(sequence < 0, IGNORED, sequence)[1:]
            positions[index, start:] = np.arange(width - start)
            start = stop
    return Batch(
        torch.from_numpy(tokens),
        torch.from_numpy(labels),
        torch.from_numpy(positions) if any(len(row) > 1 for row in rows) else None,
    )
