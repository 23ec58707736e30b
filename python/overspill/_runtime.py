"""The state that ties a model's parameters to their engine."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from . import _torch_private as private
from ._gradient import Gradient
from ._native import Access, Engine, Memory
from ._optimizer_state import StateHome
from ._stored import StoredTensor
from ._weight import Weight


class Runtime:
    """What the parameters of one offloaded model share. It lives for as long as any of them."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.engine = engine
        self.device = device
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        self._trainable: set[int] = set()
        self._escaped: list[tuple[weakref.ref[torch.Tensor], Memory, object]] = []
        self._addressed: tuple[torch.Tensor, ...] = ()

    def register(self, parameter: torch.Tensor) -> None:
        self._parameters.append(weakref.ref(parameter))

    def expect_gradient(self, weight: Weight) -> None:
        """Makes room for all gradients when the first arrives, so that it takes one placement."""
        if weight.place.first not in self._trainable:
            alive = (reference() for reference in self._parameters)
            weights = [record_of(p).weight for p in alive if p is not None and p.requires_grad]
            trainable = {index for each in (weight, *weights) for index in each.place.indices}
            self.engine.prepare_training(sorted(trainable), False)
            self._trainable |= trainable

    def watch(self, parameter: torch.Tensor, lease: Memory, also_keep: object) -> None:
        """A view of the weight has outlived its block, and could be written at any time."""
        self._escaped.append((weakref.ref(parameter), lease, also_keep))

    def keep_addressed(self, values: torch.Tensor) -> None:
        """Keeps the last two raw addresses handed out valid for the call that follows."""
        self._addressed = (*self._addressed[-1:], values)

    def settle(self) -> None:
        """Tells the engine of writes through escaped views, and lets go of what is unused."""
        self._addressed = ()
        if self._escaped:
            for reference, *_ in self._escaped:
                if (parameter := reference()) is not None:
                    record_of(parameter).notice_writes(parameter)
            self._escaped = [entry for entry in self._escaped if entry[1].shared()]


class Record:
    """One offloaded parameter's state. The parameter refers to it, and not the other way round."""

    def __init__(self, runtime: Runtime, weight: Weight, parameter: torch.Tensor) -> None:
        self.runtime = runtime
        self.weight = weight
        # Its version counts every change, so that autograd can tell when a saved weight is stale.
        self.stored = StoredTensor(weight)
        # What `data` is outside the block: if anything gets past the guard, the result is NaN.
        nan = torch.full((), torch.nan, dtype=weight.like.dtype, device=weight.device)
        self.placeholder = nan.expand(weight.like.shape)
        self.open_blocks = 0
        self.data_aliases: list[torch.Tensor] = []
        self.state_home: StateHome | None = None  # Of the optimizer whose state the engine holds.
        self._seen_version = private.version(parameter)
        self._gradient: weakref.ref[Gradient] | None = None

    def notice_writes(self, parameter: torch.Tensor) -> None:
        """While the weight is leased, passes on any in-place change made to it directly."""
        version = private.version(parameter)
        if version != self._seen_version or any(map(private.version, self.data_aliases)):
            self.weight.lease(Access.WRITE)
            self._seen_version = version

    def count_change(self, parameter: torch.Tensor) -> None:
        torch.autograd.graph.increment_version((parameter, self.stored))
        self._seen_version = private.version(parameter)

    def take_gradient(self, parameter: torch.Tensor) -> None:
        """Moves `parameter.grad` into the engine, unless it is there, and leaves a stand-in."""
        values = parameter.grad
        current = self._gradient() if self._gradient else None
        if values is None or (
            isinstance(values, StoredTensor)
            and values.is_whole
            and values.holder is current
            and current.in_engine
        ):
            return
        self.runtime.expect_gradient(self.weight)
        if current is not None:
            current.move_out()
        gradient = Gradient(self.weight)
        gradient.add(values)
        self._gradient = weakref.ref(gradient)
        parameter.grad = StoredTensor(gradient)


def find_record(tensor: Any) -> Record | None:
    record: Record | None = vars(tensor).get("_overspill")
    return record


def record_of(parameter: torch.Tensor) -> Record:
    record: Record = vars(parameter)["_overspill"]
    return record
