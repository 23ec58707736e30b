"""Looking tokens up in an embedding table that stays where it is."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from .tiling import Tile
from .weight import Weight


def reads_rows(table: Weight) -> bool:
    tiling = table.tiling
    return (
        not torch.is_grad_enabled()
        and table.like.is_contiguous()
        and any(map(tiling.handle.reads_rows, tiling.indices))
    )


def gather_rows(
    table: Weight, ids: torch.Tensor, read: Callable[[Tile, NDArray[np.int64]], torch.Tensor]
) -> torch.Tensor:
    """`read` gives some of a tile's rows, by their numbers in it. Each is asked for once."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"the indices into {table.name} are {ids.dtype}, and must be integers")
    words, width = table.like.shape
    wanted, positions = ids.cpu().long().unique(return_inverse=True)
    numbers, parts = wanted.numpy(), []
    if len(numbers) == 0:
        return torch.empty((*ids.shape, width), dtype=table.like.dtype, device=table.device)
    if not 0 <= numbers[0] <= numbers[-1] < words:
        raise IndexError(f"index out of range in {table.name}")
    for tile in table.tiling.tiles:
        span = tile.rows or slice(0, words)
        first, last = numbers.searchsorted([span.start, span.stop])
        if first < last:
            parts.append(read(tile, numbers[first:last] - span.start))
    rows = (parts[0] if len(parts) == 1 else torch.cat(parts)).to(table.device)
    # Detached, because a view that a custom function returns cannot be changed in place.
    return rows[positions.to(table.device).flatten()].view(*ids.shape, width).detach()


def look_up(table: Weight, ids: torch.Tensor) -> torch.Tensor:
    width = table.like.shape[1]

    def read(tile: Tile, numbers: NDArray[np.int64]) -> torch.Tensor:
        rows = torch.empty((len(numbers), width), dtype=table.like.dtype, device="cpu")
        table.tiling.handle.read_rows(tile.id, width, numbers, rows.data_ptr())
        return rows

    return gather_rows(table, ids, read)
