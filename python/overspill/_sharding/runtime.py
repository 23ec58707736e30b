"""The state that ties a sharded model's parameters to the engine, and to the other ranks."""

import weakref
from collections.abc import Sequence

import torch

from .._native import Error
from .._pool import Handle
from .._runtime.runtime import Runtime
from .._runtime.tracker import Tracker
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
        self.written_in_block: str | None = None

    def register(self, parameter: torch.Tensor, weight: Weight) -> None:
        super().register(parameter, weight)
        self.reducer.parameters.append(weakref.ref(parameter))

    def fetch_block(self, index: int) -> Sequence[torch.Tensor]:
        return self._gatherer.block(index)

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

    def _new_gradient(self) -> Gradient:
        return ShardedGradient(self.weight, self.runtime.reducer)
