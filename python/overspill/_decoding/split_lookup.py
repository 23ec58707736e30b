"""A short way to a few rows of an embedding table in RAM. The GPU stands idle until it has them."""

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
        rows = _copied_rows(tracker.weight, ids.reshape(-1).tolist()) if applies else None
        return None if rows is None else rows.view(*ids.shape, -1)


def _copied_rows(table: Weight, numbers: list[int]) -> torch.Tensor | None:
    """None leaves them, or an index that is out of range, to the usual way."""
    like, tiling = table.like, table.tiling
    if not (like.is_contiguous() and 0 <= min(numbers) <= max(numbers) < len(like)):
        return None
    if not isinstance(table, EncodedWeight):
        rows = torch.empty((len(numbers), like.shape[1]), dtype=like.dtype, device=table.device)
        size = like.shape[1] * like.itemsize
        return (
            rows if tiling.handle.copy_rows(tiling.first, size, numbers, rows.data_ptr()) else None
        )
    if not table.is_matrix or (form := table.form.one_row()) is None:
        return None
    packed = torch.empty(len(numbers) * form.bytes, dtype=torch.uint8, device=table.device)
    if not tiling.handle.copy_rows(tiling.first, form.bytes, numbers, packed.data_ptr()):
        return None
    return table.decode(Fetched(form, packed.data_ptr(), packed), 0, len(numbers))
