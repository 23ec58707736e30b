"""A short way to a few rows of an embedding table in RAM. The GPU asks the host for them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .._native import MOST_SPLIT_TOKENS
from .._runtime.tracker import find_held
from .._tensors.encoded import EncodedWeight, Fetched
from .._tensors.weight import Weight
from .._torch import opaque, private
from .._torch.override import ends_in_its_class
from .._torch.patches import is_stock
from .late_stop import running
from .split_products import takes_own_products


class SplitLookup:
    """Wraps an embedding layer's forward method."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, forward: Callable[..., Any], /, input: torch.Tensor) -> Any:
        rows = self._look_up(forward, input)
        return forward(input) if rows is None else rows

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, forward: Callable[..., Any], ids: torch.Tensor) -> torch.Tensor | None:
        module: Any = self._module()
        parameter = private.own_parameters(module).get("weight")
        if parameter is None or (tracker := find_held(parameter)) is None:
            return None
        tiling = tracker.weight.tiling
        applies = (
            tiling.handle.is_splitting(tiling.stream)
            and tiling.handle.reads_rows(tiling.first)
            and not tiling.is_tiled
            and type(ids) is torch.Tensor
            and ids.dtype == torch.int64
            and ids.device == tiling.device
            and 0 < ids.numel() <= MOST_SPLIT_TOKENS
            and module.max_norm is None
            and opaque.listening.listener is None
            and takes_own_products()
            and is_stock(nn.Embedding, "forward")
            and is_stock(functional, "embedding")
            and ends_in_its_class(forward, module, "forward")
        )
        if not (applies and _are_in_range(ids, len(tracker.weight.like))):
            return None
        rows = _copied_rows(tracker.weight, ids.reshape(-1).contiguous())
        return None if rows is None else rows.view(*ids.shape, -1)


def _are_in_range(ids: torch.Tensor, rows: int) -> bool:
    """Looking waits for the GPU. So the engine checks those that `generate` has just chosen."""
    if running.stop is not None and running.stop.is_ahead:
        return True
    return all(0 <= each < rows for each in ids.reshape(-1).tolist())


def _copied_rows(table: Weight, ids: torch.Tensor) -> torch.Tensor | None:
    """None leaves them to the usual way."""
    like, tiling = table.like, table.tiling

    def stored(size: int) -> torch.Tensor | None:
        rows = torch.empty((len(ids), size), dtype=torch.uint8, device=table.device)
        places = ids.data_ptr(), len(ids), rows.data_ptr()
        return rows if tiling.handle.split_lookup(tiling.first, size, *places) else None

    if not like.is_contiguous():
        return None
    if not isinstance(table, EncodedWeight):
        rows = stored(like.shape[1] * like.itemsize)
        return None if rows is None else rows.view(like.dtype)
    form = table.form.one_row() if table.is_matrix else None
    if form is None or (packed := stored(form.bytes)) is None:
        return None
    return table.decode(Fetched(form, packed.data_ptr(), packed), 0, len(ids))
