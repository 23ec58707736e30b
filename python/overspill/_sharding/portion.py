"""Which elements of a parameter a rank holds."""

from typing import NamedTuple

import torch

from .._native import LEAST_BYTE_MOMENTS, MOMENT_GROUP


class Portion(NamedTuple):
    """A run of the elements, in their order in memory. The last rank's may be shorter."""

    like: torch.Tensor  # The whole parameter, on the meta device.
    rank: int
    ranks: int

    @property
    def width(self) -> int:
        """Whole groups of 8-bit moments, whose bits would otherwise depend on the ranks."""
        count = self.like.numel()
        unit = MOMENT_GROUP if count >= LEAST_BYTE_MOMENTS else 1
        return -(-count // (self.ranks * unit)) * unit

    @property
    def begin(self) -> int:
        return self.rank * self.width

    @property
    def end(self) -> int:
        return min(self.begin + self.width, self.like.numel())

    @property
    def reaches_every_rank(self) -> bool:
        return (self.ranks - 1) * self.width < self.like.numel()

    @property
    def gathered_bytes(self) -> int:
        return self.ranks * self.width * self.like.itemsize

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """`whole` must be laid out as `like` is."""
        return whole.as_strided((whole.numel(),), (1,))[self.begin : self.end]

    def allocate(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Flat room for the whole, padded so that every rank's piece is as long."""
        with torch.inference_mode(False):
            return torch.empty(self.ranks * self.width, dtype=dtype, device=device)

    def whole_in(self, pieces: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            return pieces.as_strided(self.like.shape, self.like.stride())
