"""Tensors that are read or computed only on demand, so that a model of any size can be loaded.

transformers renames, casts and fuses these as it would real ones. Where the result is still a list
of ranges in the files, the engine reads it in place. Anything else is computed later, one weight at
a time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._files.encoded import Encoded, joined, stacked
from ..._files.model.entry import FileEntry
from ..._files.origin import Range, slice_ranges
from ..._torch import private

aten = torch.ops.aten
_CPU = torch.device("cpu")
_SAME_ORDER = (aten.alias.default, aten.detach.default, aten.view.default, aten.unsqueeze.default)
_COPIES = (aten.clone.default, aten._to_copy.default)
_CUTS = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)
_MOST_RANGES = 1 << 14


class DeferredTensor(torch.Tensor):
    _compute: Callable[[], torch.Tensor]
    _ranges: list[Range] | None
    _encoded: Encoded | None
    _viewed: DeferredTensor | None
    _changed: torch.Tensor | None  # Its values, once something has written to them.

    __torch_function__ = private.no_torch_function

    @staticmethod
    def __new__(
        cls: type[DeferredTensor],
        like: torch.Tensor,
        compute: Callable[[], torch.Tensor],
        ranges: list[Range] | None = None,
        viewed: DeferredTensor | None = None,
        encoded: Encoded | None = None,
    ) -> DeferredTensor:
        tensor = private.make_wrapper(cls, like, _CPU)
        tensor._compute, tensor._ranges, tensor._viewed = compute, ranges, viewed
        tensor._encoded, tensor._changed = encoded, None
        return tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @staticmethod
    def of(entry: FileEntry) -> DeferredTensor:
        like = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
        if entry.strides is not None:
            flat = DeferredTensor.of(entry._replace(shape=(entry.span,), strides=None))
            return DeferredTensor(
                like,
                lambda: flat.evaluate().as_strided(entry.shape, entry.strides or ()).contiguous(),
            )
        ranges = [Range(entry.path, entry.offset_bytes, like.numel(), entry.dtype)]
        return DeferredTensor(like, lambda: read_entry(entry), None if entry.member else ranges)

    def evaluate(self) -> torch.Tensor:
        return self._compute() if self._changed is None else self._changed

    def ranges(self) -> list[Range] | None:
        """The ranges that hold its elements in order, if there are such."""
        root = self._root()
        return self._ranges if root._changed is None and self.is_contiguous() else None

    def encoded(self) -> Encoded | None:
        """Its form in the files, unless its ranges would take no more room."""
        if self._encoded is None or self._root()._changed is not None:
            return None
        return self._encoded.unless_as_floats(self.nbytes if self.ranges() else None)

    def _root(self) -> DeferredTensor:
        return self if self._viewed is None else self._viewed._root()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """PyTorch's own would not tell this tensor of its new values."""
        values = values.evaluate() if isinstance(values, DeferredTensor) else values.detach()
        shell = DeferredTensor(values, values.detach)
        private.set_data(self, shell)
        self._viewed, self._changed = None, values

    def tolist(self) -> Any:
        return self.evaluate().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: private.Operator,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}

        def run() -> Any:
            real = private.tree_map_only(DeferredTensor, DeferredTensor.evaluate, (args, kwargs))
            return operator(*real[0], **real[1])

        def run_for(index: int) -> Any:
            return run()[index]

        if written := private.written_arguments(operator, args, kwargs):
            for root in (t._root() for t in written if isinstance(t, DeferredTensor)):
                root._changed = root.evaluate()
            return None if run() is None else written[0]
        likes = _infer(operator, args, kwargs)
        viewed = args[0] if operator.is_view else None

        def result(like: torch.Tensor, compute: Callable[[], torch.Tensor]) -> DeferredTensor:
            ranges, encoded = _ranges_of(operator, args, like), _encoded_of(operator, args, like)
            return DeferredTensor(like, compute, ranges, viewed, encoded)

        if isinstance(likes, torch.Tensor):
            return result(likes, run)
        if isinstance(likes, list):
            return [result(like, functools.partial(run_for, i)) for i, like in enumerate(likes)]
        return run()


def read_entry(entry: FileEntry) -> torch.Tensor:
    raw = torch.empty(entry.span * entry.dtype.itemsize, dtype=torch.uint8, device=_CPU)
    memory, start = raw.numpy().data, 0
    for chunk in entry.chunks():
        memory[start : start + len(chunk)] = chunk
        start += len(chunk)
    return (
        raw.view(entry.dtype).view(entry.shape)
        if raw.numel()
        else torch.empty(entry.shape, dtype=entry.dtype)
    )


def _infer(operator: private.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The operator's results on the meta device, or None if it has to be run to know them."""

    def on_meta(t: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")

    if torch.Tag.data_dependent_output in operator.tags or (kwargs.get("device") or _CPU) != _CPU:
        return None
    args, kwargs = private.tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    try:
        return operator(
            *args, **(kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs)
        )
    except (RuntimeError, NotImplementedError):
        return None


def _ranges_of(
    operator: private.Operator, args: Sequence[Any], result: torch.Tensor
) -> list[Range] | None:
    if operator in (aten.cat.default, aten.stack.default):
        dim = args[1] if len(args) > 1 else 0
        return _interleave(args[0], math.prod(result.shape[: dim % result.dim()]))
    if operator not in _SAME_ORDER + _COPIES + _CUTS:
        return None
    ranges: list[Range] | None = args[0].ranges()
    if operator in _CUTS:
        start = int(result.storage_offset())  # `_infer` starts every tensor at 0.
        is_one_run = result.is_contiguous() and result.numel() > 0
        return (
            slice_ranges(ranges, start, start + result.numel()) if ranges and is_one_run else None
        )
    # The engine converts once, from the file's dtype, so it cannot repeat an earlier rounding.
    rounded = ranges and any(part.dtype != args[0].dtype for part in ranges)
    return None if rounded and result.dtype != args[0].dtype else ranges


def _encoded_of(
    operator: private.Operator, args: Sequence[Any], result: torch.Tensor
) -> Encoded | None:
    """It survives only a copy, one rounding, a cut between rows, or being joined to others."""
    if operator in (aten.cat.default, aten.stack.default):
        parts = [each._encoded for each in args[0] if _is_as_encoded(each, result.dtype)]
        dim = (args[1] if len(args) > 1 else 0) % result.dim()
        if len(parts) < len(args[0]):
            return None
        if operator is aten.stack.default:
            return stacked(parts) if dim == 0 else None
        return joined(parts) if dim == result.dim() - 2 else None
    if operator not in _SAME_ORDER + _COPIES + _CUTS or not result.is_contiguous():
        return None
    source: DeferredTensor = args[0]
    if (encoded := source._encoded) is None or source._root()._changed is not None:
        return None
    if operator in _CUTS:
        return _rows_of(encoded, result)
    is_exact = source.dtype == torch.float32 or source.nbytes == encoded.nbytes
    is_same = result.shape == source.shape and (is_exact or result.dtype == source.dtype)
    return encoded if is_same else None


def _rows_of(whole: Encoded, part: torch.Tensor) -> Encoded | None:
    """A scaled format's rows may share scales."""
    is_plain = whole.can_be_tiled and 1 in whole.weave and whole.bands[0].scaling is None
    if not is_plain or part.shape[1:] != (whole.columns,) or part.numel() == 0:
        return None
    first = part.storage_offset() // whole.columns
    return whole.tile(slice(first, first + len(part)))


def _is_as_encoded(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return (
        isinstance(tensor, DeferredTensor)
        and tensor._encoded is not None
        and tensor._root()._changed is None
        and tensor.dtype == dtype
    )


def _interleave(tensors: Sequence[torch.Tensor], rows: int) -> list[Range] | None:
    """The ranges of tensors joined along the dimension that has `rows` rows before it."""
    lists = [t.ranges() if isinstance(t, DeferredTensor) else None for t in tensors]
    if len({t.dtype for t in tensors}) > 1 or rows * len(lists) > _MOST_RANGES:
        return None
    joined: list[Range] = []
    for row in range(rows):
        for tensor, ranges in zip(tensors, lists, strict=True):
            if ranges is None:
                return None
            length = tensor.numel() // rows
            joined += slice_ranges(ranges, row * length, (row + 1) * length)
    return joined
