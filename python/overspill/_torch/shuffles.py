"""How a converter may have moved a weight's values, and putting a stack of matrices right."""

from typing import NamedTuple

import torch


class WovenColumns(NamedTuple):
    """Each stored row is a grid of equal runs of values, and the parameter's has its transpose."""

    down: int
    across: int

    def undo(self, stack: torch.Tensor) -> torch.Tensor:
        return _transposed_runs(stack, self.down, self.across)

    def as_stored(self, vectors: torch.Tensor) -> torch.Tensor:
        return _transposed_runs(vectors, self.across, self.down)


class TransposedRows(NamedTuple):
    """The values of each matrix's first rows are stored in the order of those rows' transpose."""

    rows: int

    def undo(self, stack: torch.Tensor) -> torch.Tensor:
        moved = stack[:, : self.rows].view(len(stack), -1, self.rows).mT
        return torch.cat([moved, stack[:, self.rows :]], 1)


Shuffle = WovenColumns | TransposedRows


def _transposed_runs(vectors: torch.Tensor, down: int, across: int) -> torch.Tensor:
    return torch.unflatten(vectors, -1, (down, across, -1)).transpose(-3, -2).flatten(-3)
