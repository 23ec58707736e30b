"""Looking tokens up in an embedding table that stays where it is."""

import torch

from .weight import Weight


def reads_rows(table: Weight) -> bool:
    tiling = table.tiling
    return (
        not torch.is_grad_enabled()
        and table.like.is_contiguous()
        and any(map(tiling.handle.reads_rows, tiling.indices))
    )


def distinct_rows(table: Weight, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """On the host: the rows that `ids` names, in order, and where among them each id is."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"the indices into {table.name} are {ids.dtype}, and must be integers")
    wanted, positions = ids.cpu().long().unique(return_inverse=True)
    if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < len(table.like):
        raise IndexError(f"index out of range in {table.name}")
    return wanted, positions


def look_up(table: Weight, ids: torch.Tensor) -> torch.Tensor:
    """Reads each row that `ids` names once."""
    words, width = table.like.shape
    wanted, positions = distinct_rows(table, ids)
    rows = torch.empty((len(wanted), width), dtype=table.like.dtype, device="cpu")
    numbers = wanted.numpy()
    for tile in table.tiling.tiles:
        span = tile.rows or slice(0, words)
        first, last = numbers.searchsorted([span.start, span.stop])
        if first < last:
            table.tiling.handle.read_rows(
                tile.id,
                width,
                numbers[first:last] - span.start,
                rows[first].data_ptr(),
            )
    return rows.to(table.device)[positions.to(table.device).flatten()].view(*ids.shape, width)
