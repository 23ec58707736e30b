"""What follows one offloaded parameter."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .._native import Access
from .._tensors.gradient import Gradient
from .._tensors.optimizer_state import StateHome
from .._tensors.stored import Copy, StoredTensor, no_memory_message
from .._tensors.weight import Weight
from .._torch import private
from .runtime import Runtime


class Tracker:
    """One offloaded parameter's state. The parameter refers to it, and not the other way round."""

    def __init__(self, runtime: Runtime, weight: Weight, parameter: torch.Tensor) -> None:
        self.runtime = runtime
        self.weight = weight
        self._parameter = weakref.ref(parameter)
        # Its version counts every change, so that autograd can tell when a saved weight is stale.
        self.stored = StoredTensor(weight)
        # What `data` is outside the block. Whatever gets past the guard raises.
        self.placeholder = torch.empty((), dtype=weight.like.dtype, device=weight.device).expand(
            weight.like.shape
        )
        private.forbid_memory_access(self.placeholder, no_memory_message(weight.name))
        self.gradient_was_assigned = False
        # Other tensors refer to its memory, so it keeps that, and the engine's copy may be stale.
        self.is_shared = False
        self.visits: set[object] = set()  # The calls of blocks that have it bound.
        self.data_aliases: list[torch.Tensor] = []
        self.state_home: StateHome | None = None  # Of the optimizer whose state the engine holds.
        self._seen_version = private.version(parameter)
        self._gradient: weakref.ref[Gradient] | None = None
        runtime.register(parameter, weight)

    def notice_late_writes(self) -> None:
        if (parameter := self._parameter()) is not None:
            self.notice_writes(parameter)

    def notice_writes(self, parameter: torch.Tensor) -> None:
        """While the weight is leased, passes on any in-place change made to it directly."""
        version = private.version(parameter)
        # Writes through `data` and then NumPy leave no trace, so trainable weights assume them.
        through_data = any(parameter.requires_grad or private.version(a) for a in self.data_aliases)
        if version != self._seen_version or through_data:
            self.weight.lease(Access.MAY_WRITE)
            self._seen_version = version

    def forget_writes(self, parameter: torch.Tensor) -> None:
        """The engine has them already."""
        self._seen_version = private.version(parameter)

    def count_change(self, parameter: torch.Tensor) -> None:
        self.weight.tiling.note_change()
        torch.autograd.graph.increment_version((parameter, self.stored))
        self._seen_version = private.version(parameter)

    def detach_aliases(self) -> None:
        """Before `data` is replaced: whatever referred to the old values keeps them."""
        aliases = [t for t in self.weight.tensors.values() if t is not self.stored]
        if aliases or self.data_aliases:
            values = self.weight.lease(Access.READ).clone()
            copy = Copy(self.weight.name, values)
            for alias in aliases:
                alias.point_to(copy)
            for plain in self.data_aliases:
                private.set_data(plain, values)

    def takes(self, gradient: torch.Tensor) -> bool:
        """The user's own buffer, a sparse gradient and one in a graph stay where they are."""
        return not (
            self.gradient_was_assigned
            or gradient.requires_grad
            or gradient.is_sparse
            or isinstance(gradient, StoredTensor)
        )

    def take_gradient(self, values: torch.Tensor) -> StoredTensor:
        """Puts a gradient in the engine, unless it is there. It stays while the result lives."""
        current = self._gradient() if self._gradient else None
        if isinstance(values, StoredTensor) and values.is_whole and values.holder is current:
            return values
        gradient = self.start_gradient()
        gradient.add(values)
        return StoredTensor(gradient)

    def start_gradient(self) -> Gradient:
        """A new one in the engine, of zeros."""
        self.runtime.expect_gradient(self.weight)
        if self._gradient and (current := self._gradient()) is not None:
            current.move_out()
        gradient = self._new_gradient()
        self._gradient = weakref.ref(gradient)
        gradient.move_in()
        return gradient

    def _new_gradient(self) -> Gradient:
        return Gradient(self.weight)


def find_tracker(tensor: Any) -> Tracker | None:
    tracker: Tracker | None = vars(tensor).get("_overspill")
    return tracker


def find_held(tensor: Any) -> Tracker | None:
    """Its tracker, if the engine has its values."""
    tracker = find_tracker(tensor)
    return None if tracker is None or tracker.is_shared else tracker


def tracker_of(parameter: torch.Tensor) -> Tracker:
    tracker: Tracker = vars(parameter)["_overspill"]
    return tracker
