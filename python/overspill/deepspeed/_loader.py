"""DeepSpeed's data loader."""

from collections.abc import Callable
from typing import Any

from torch.utils import data

from .._sharding import roles


def make_loader(
    dataset: Any,
    batch: int,
    collate: Callable[..., Any] | None,
    drop_last: bool,
    shuffles: bool,
    sampler: Any,
    workers: int,
) -> Any:
    """In DeepSpeed's order, which is the same every epoch unless the script calls `set_epoch`."""
    if sampler is None and not isinstance(dataset, data.IterableDataset):
        sampler = data.DistributedSampler(dataset, roles.count(), roles.rank(), shuffles)
    loader = data.DataLoader(
        dataset,
        batch,
        sampler=sampler,
        num_workers=workers,
        collate_fn=collate,
        drop_last=drop_last,
    )
    vars(loader)["data_sampler"] = sampler
    return loader
