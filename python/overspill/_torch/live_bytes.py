"""Measuring what some code allocates, on any device, and without resetting PyTorch's own peak."""

import weakref
from typing import Any

import torch

from . import private


class LiveBytes(private.DispatchMode):
    """The most that the results of operators have held at once, while it was entered."""

    is_passive = True  # It needs no operator that the engine would otherwise replace.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self._now = 0
        self._seen = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not (func.is_view or private.written_arguments(func, args, kwargs or {})):
            for tensor in private.tree_leaves(result):
                if type(tensor) is torch.Tensor and not tensor.is_meta:
                    self._add(private.storage_of(tensor))
        return result

    def _add(self, storage: torch.UntypedStorage | None) -> None:
        if storage is not None and storage not in self._seen:
            self._seen.add(storage)
            self._change(storage.nbytes())
            weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, count: int) -> None:
        self._now += count
        self.peak = max(self.peak, self._now)
