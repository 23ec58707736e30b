"""The state that ties a sharded model's parameters to the engine, and to the other ranks."""

import weakref
from collections.abc import Sequence

import torch

from .._native import Error
from .._pool import Handle
from .._runtime.block import Block
from .._runtime.runtime import Runtime
from .._runtime.tracker import Tracker, find_tracker
from .._tensors.gradient import Gradient
from .._tensors.mirror import Mirror
from .._tensors.tiling import Tile, Tiling
from .._tensors.weight import Weight
from .._torch import private
from .gatherer import Gatherer
from .gradient import Reducer, ShardedGradient, is_sharded
from .order import Order
from .portion import Portion
from .weight import ShardedTiling, ShardedWeight


class ShardedRuntime(Runtime):
    can_share = False

    def __init__(
        self,
        handle: Handle,
        device: torch.device,
        order: Order,
        portions: dict[str, Portion],
        blocks: Sequence[Sequence[int]],
        scratch_folder: str,
    ) -> None:
        super().__init__(handle, device)
        shards = [
            (
                portion,
                Tiling(
                    handle, [Tile(index, None)], portion.of(portion.like), device, self.addressed
                ),
            )
            for index, portion in enumerate(portions.values())
        ]
        self._gatherer = Gatherer(order, handle, shards, blocks)
        self.tilings = [
            ShardedTiling(name, portion, shard, self._gatherer, self.addressed, scratch_folder)
            for name, (portion, shard) in zip(portions, shards, strict=True)
        ]
        self.reducer = Reducer(order, self.tilings)
        self.blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self.written_in_block: str | None = None

    def register(self, parameter: torch.Tensor, weight: Weight) -> None:
        super().register(parameter, weight)
        self.reducer.parameters.append(weakref.ref(parameter))

    def fetch_block(self, index: int) -> Sequence[torch.Tensor]:
        return self._gatherer.block(index)

    def retire_departed(self) -> int:
        """A collective. Frees what all ranks have resized or dropped. Returns the reserve left."""
        staying = {id(p) for p in self.parameters() if (t := find_tracker(p)) and t.runtime is self}
        own = {i for i, each in enumerate(self.reducer.parameters) if id(each()) not in staying}
        departed = set.intersection(*self._gatherer.order.world.collect(own))
        self._gatherer.retire(departed)
        for block in self.blocks:
            block.parameters = [p for p in block.parameters if id(p) in staying]
        for index in departed - self.reducer.retired:
            self.handle.remove(index)
        self.reducer.retired = departed
        return self._gatherer.reserve_bytes()

    def refuse_writes_in_blocks(self) -> None:
        name, self.written_in_block = self.written_in_block, None
        if name is not None:
            raise Error(
                f"{name} was changed in its own forward pass, but it is sharded, so that changed "
                "only this rank's copy. Make the change between steps, on every rank, inside "
                "`with overspill.gathered():`."
            )


class ShardedTracker(Tracker):
    runtime: ShardedRuntime
    weight: ShardedWeight
    _watched: Mirror | None = None

    def watch(self, lent: torch.Tensor) -> None:
        if self.visits:
            self._watched = self._watched or Mirror(lent.detach(), is_lease=True)
        else:
            super().watch(lent)

    def notice_writes(self, parameter: torch.Tensor) -> None:
        version = private.version(parameter)
        watched, self._watched = self._watched, None
        is_recorded = version != self._seen_version or any(map(private.version, self.data_aliases))
        if is_recorded or (watched is not None and watched.was_written()):
            self._seen_version = version
            self.runtime.written_in_block = self.weight.name

    def takes(self, gradient: torch.Tensor) -> bool:
        """Left on the parameter, it would be this rank's alone."""
        if gradient.requires_grad:
            raise Error(f"{self.weight.name} is sharded, so backward cannot take create_graph=True")
        return not is_sharded(gradient)

    def start_gradient(self) -> Gradient:
        parameter = self._parameter()
        if parameter is not None and id(parameter) in self.runtime.assigned:
            del self.runtime.assigned[id(parameter)]
            gradient = private.get_grad(parameter) if private.in_backward() else None
            if gradient is not None and (storage := private.storage_of(gradient)) is not None:
                self.weight.tiling.order.taken[storage] = self.weight.name
        return super().start_gradient()

    def _new_gradient(self) -> Gradient:
        return ShardedGradient(self.weight, self.runtime.reducer)
