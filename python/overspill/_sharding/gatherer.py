"""Putting a model's shards together: weights ahead of their use, and anything else on demand."""

import enum
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from .._native import Access, Field, Forecast
from .._pool import Handle
from .._tensors.stored import StoredTensor
from .._tensors.tiling import Tiling
from .._tensors.weight import Weight
from .._torch import interop, private
from .agenda import Task
from .collective import Collective
from .order import Order
from .portion import Portion


class _Kind(enum.IntEnum):
    """Other kinds are the values of `Field`."""

    UNIT = -1
    GRADIENT = -2
    WRITE = -3  # Its position is the rank that writes.


_Wholes = dict[int, torch.Tensor]  # By parameter.


def reserve_bytes(portions: Mapping[int, Portion], blocks: Sequence[Sequence[int]]) -> int:
    """The unit in use and the next, a gradient on its way out, and Gloo's copy of one tensor."""
    sizes = {index: portion.gathered_bytes for index, portion in portions.items()}
    largest = max(sizes.values(), default=0)
    return 2 * max([largest, *(sum(sizes[i] for i in block) for block in blocks)]) + 2 * largest


class Gatherer:
    """A unit is what is gathered at once: a block, or one weight that is used outside its block.

    What it has learned and what it has under way are the same on every rank.
    """

    def __init__(
        self,
        order: Order,
        handle: Handle,
        shards: Sequence[tuple[Portion, Tiling]],
        blocks: Sequence[Sequence[int]],
    ) -> None:
        self.order = order
        self._number = order.agenda.add(self)
        self._handle = handle
        self._shards = shards
        self._blocks = blocks  # As the handle has them.
        self._block_count = len(blocks)
        self._units = [*blocks, *([index] for index in range(len(shards)))]
        self._block_of = {index: unit for unit, block in enumerate(blocks) for index in block}
        # The forecast learns where the ranks rest, as if that were one more unit.
        self._pause = len(self._units)
        self._is_resting = True
        self._forecast = Forecast()
        self._forecast.seed([*range(len(blocks)), self._pause])
        self._ahead: tuple[int, list[Collective]] | None = None
        self._latest: _Wholes = {}  # This rank's alone.

    def retire(self, indices: Collection[int]) -> None:
        """Every rank calls it while they rest."""
        self._units = [[index for index in unit if index not in indices] for unit in self._units]

    def reserve_bytes(self) -> int:
        alone = (index for unit in self._units[self._block_count :] for index in unit)
        return reserve_bytes({i: self._shards[i][0] for i in alone}, self._units)

    def block(self, unit: int) -> list[torch.Tensor]:
        if not all(index in self._latest for index in self._units[unit]):
            self._ask_for(unit)
        return [self._latest[index] for index in self._units[unit]]

    def weight(self, index: int) -> torch.Tensor:
        """For reading only. The backward pass will want the rest of its block too."""
        if index not in self._latest:
            alone = self._block_count + index
            self._ask_for(self._block_of.get(index, alone) if private.in_backward() else alone)
        return self._latest[index]

    def field(self, index: int, field: Field) -> torch.Tensor:
        """A new copy, where the model computes."""
        whole: torch.Tensor = self.order.agenda.ask(Task(self._number, field.value, index))
        return whole

    def gradient(self, index: int) -> torch.Tensor:
        whole: torch.Tensor = self.order.agenda.ask(Task(self._number, _Kind.GRADIENT, index))
        return whole

    def write(self, index: int, whole: torch.Tensor) -> None:
        """Gives every rank its shard of this one's new values for a weight."""
        self.order.agenda.ask(
            Task(self._number, _Kind.WRITE, index, 0, self.order.world.rank), whole
        )

    def serve(self, task: Task, is_own: bool, given: Any) -> torch.Tensor | None:
        self._latest = {}
        if task.kind == _Kind.WRITE:
            self._take_write(task.index_in_service, task.position, given)
            return None
        if task.kind != _Kind.UNIT:
            index = task.index_in_service
            collective = self._start(index, self._own_values(index, task.kind))
            return self._shards[index][0].whole_in(collective.finish())
        unit, backward = task.index_in_service, bool(task.backward)
        wholes = self._take(unit, backward)
        self._latest = wholes if is_own else {}
        del wholes
        self._forecast.observe(unit, backward)
        self._is_resting = False
        for following in self._forecast.next(1):
            if following != self._pause and self._units[following]:
                self._ahead = following, self._start_unit(following, backward)
        return None

    def rest(self) -> None:
        self._drop_ahead()
        if not self._is_resting:
            self._forecast.observe(self._pause, False)
        self._is_resting, self._latest = True, {}

    def _take_write(self, index: int, source: int, whole: torch.Tensor | None) -> None:
        self._drop_ahead()
        portion, tiling = self._shards[index]
        if whole is None:
            whole = portion.whole_in(portion.allocate(portion.like.dtype, tiling.device))
        self.order.world.broadcast(whole, source)
        StoredTensor(Weight("a shard", tiling)).copy_(portion.of(whole))

    def _ask_for(self, unit: int) -> None:
        # Odd, so that in the backward pass it comes just before its own gradients.
        position = 2 * max(self._units[unit]) + 1
        self.order.agenda.ask(Task(self._number, _Kind.UNIT, unit, private.in_backward(), position))

    def _take(self, unit: int, backward: bool) -> _Wholes:
        if self._ahead is not None and self._ahead[0] == unit:
            (_, collectives), self._ahead = self._ahead, None
        else:
            self._drop_ahead()
            collectives = self._start_unit(unit, backward)
        return {
            index: self._shards[index][0].whole_in(collective.finish())
            for index, collective in zip(self._units[unit], collectives, strict=True)
        }

    def _drop_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        for collective in ahead[1] if ahead else ():
            collective.finish()

    def _start_unit(self, unit: int, backward: bool) -> list[Collective]:
        indices = self._units[unit]
        stream = self._shards[indices[0]][1].stream
        if unit < self._block_count:
            fetched = self._handle.fetch_block(unit, stream, backward, True)
            leases = [fetched[self._blocks[unit].index(index)] for index in indices]
        else:
            leases = [self._handle.fetch_weight(indices[0], Access.READ, stream, backward)]
        return [
            self._start(index, interop.as_tensor(lease, self._shards[index][1].layouts[index]))
            for index, lease in zip(indices, leases, strict=True)
        ]

    def _own_values(self, index: int, kind: int) -> torch.Tensor:
        tiling = self._shards[index][1]
        if kind == _Kind.GRADIENT:
            memory, scale = self._handle.fetch_gradient(index, Access.READ, tiling.stream)
            return interop.as_tensor(memory, tiling.layouts[index]) * scale
        if kind != Field.WEIGHT.value:
            return tiling.snapshot(Field(kind))
        memory = self._handle.fetch_weight(index, Access.READ, tiling.stream, False)
        return interop.as_tensor(memory, tiling.layouts[index])

    def _start(self, index: int, own: torch.Tensor) -> Collective:
        """The shard is copied into place, so that its lease need not outlast the collective."""
        portion, tiling = self._shards[index]
        pieces = portion.allocate(own.dtype, tiling.device)
        pieces[portion.begin : portion.end] = own
        return self.order.world.start_gather(pieces)
