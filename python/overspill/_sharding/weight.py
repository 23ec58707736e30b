"""A parameter of which this rank's engine holds one shard."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from .. import _native
from .._native import Access, Error, Field
from .._runtime.tracker import find_tracker
from .._tensors.holder import Holder, with_mirrors
from .._tensors.mirror import Mirror
from .._tensors.stored import StoredTensor, no_memory_message
from .._tensors.tiling import Addressed, Tile, Tiling
from .._tensors.weight import Weight
from .._torch import interop, private
from .._torch.aliases import own_their_storage
from .gatherer import Gatherer
from .order import Order, current
from .portion import Portion


class ShardedTiling(Tiling):
    """It takes and gives whole tensors. `shard` is the tiling of the flat part that is here."""

    is_sharded = True

    def __init__(
        self,
        name: str,
        portion: Portion,
        shard: Tiling,
        gatherer: Gatherer,
        addressed: Addressed,
        scratch_folder: str,
    ) -> None:
        self.shard = shard
        super().__init__(shard.handle, shard.tiles, portion.like, shard.device, addressed)
        self.layouts = shard.layouts
        self.name = name
        self.portion = portion
        self.gatherer = gatherer
        self.order = gatherer.order
        self._scratch_folder = scratch_folder

    @property
    def has_master_extra(self) -> bool:
        return self.shard.has_master_extra

    @has_master_extra.setter
    def has_master_extra(self, value: bool) -> None:
        self.shard.has_master_extra = value

    @property
    def moments_dtype(self) -> torch.dtype:
        return self.shard.moments_dtype

    @moments_dtype.setter
    def moments_dtype(self, value: torch.dtype) -> None:
        self.shard.moments_dtype = value

    def start_of(self, tile: Tile) -> int:
        return self.portion.begin

    def gather(self, field: Field) -> torch.Tensor:
        """A copy of the whole, where the model computes."""
        is_weight = field == Field.WEIGHT
        self.order.require_service(self.name if is_weight else f"the state of {self.name}")
        return self.gatherer.field(self.first, field)

    def snapshot(self, field: Field, folder: str = "") -> torch.Tensor:
        whole = self.gather(field).cpu()
        folder = folder or self._scratch_folder
        memory = _native.move_to_snapshot(whole.data_ptr(), whole.nbytes, folder)
        return interop.as_host_tensor(memory, self.like_field(field))

    def write(self, field: Field, values: torch.Tensor) -> None:
        if field == Field.WEIGHT and self.order.writer is not None:
            self.write_for_all(values)
            return
        with self.order.unbroken:
            self.shard.write(field, self.own_part(values, self.like_field(field)))

    def write_for_all(self, weight: torch.Tensor) -> None:
        if self.order.writer == self.portion.rank:
            self.gatherer.write(self.first, interop.conform(weight, self.like, self.device))

    def own_part(self, values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Of values that are about to be written. No rank writes while another is still reading."""
        self.order.require_service(self.name)
        where = self.device if values.device == self.device else interop.CPU
        part = self.portion.of(interop.conform(values, like, where))
        self.order.meet(f"a write to {self.name}")
        return part


class ShardedWeight(Weight):
    tiling: ShardedTiling

    def lease(self, access: Access) -> torch.Tensor:
        if access == Access.MAY_WRITE:  # Nothing would bring such a write back to the shards.
            raise Error(no_memory_message(self.name))
        if access == Access.WRITE:
            return self.tiling.gather(Field.WEIGHT)
        self.tiling.order.require_service(self.name)
        return self.tiling.gatherer.weight(self.tiling.first)

    def commit(self, whole: torch.Tensor) -> None:
        self.keep_casts()
        if self.tiling.order.writer is not None:
            self.tiling.write_for_all(whole)
            return
        with self.tiling.order.unbroken:
            part = self.tiling.own_part(whole, self.like)
            StoredTensor(Weight(self.name, self.tiling.shard)).copy_(part)

    def is_at_hand(self) -> bool:
        return False

    def push(self, but: Mirror | None = None) -> None:
        """Every change is made while the ranks serve each other, so any of them can gather."""
        self.mirrors = tuple(each for each in self.mirrors if _is_kept(each))
        if self.mirrors:
            values = self.tiling.gather(Field.WEIGHT)
            for mirror in self.mirrors:
                mirror.refresh(values)


def _is_kept(mirror: Mirror) -> bool:
    """Mirrors that are parts of one buffer do not count as each other's users."""
    storage = private.storage_identity(mirror.values)
    others = (each.values for holder in with_mirrors() for each in holder.mirrors)
    return not own_their_storage([v for v in others if private.storage_identity(v) == storage])


def refresh_mirrors(holders: Iterable[Holder]) -> None:
    """Of the sharded weights among them, after changes that this rank has not made itself."""
    for holder in [each for each in holders if isinstance(each, ShardedWeight)]:
        holder.pull()
        holder.push()


def order_of(tensors: Iterable[torch.Tensor]) -> Order | None:
    """None unless one of them is a sharded parameter."""
    if current() is None:
        return None
    weights = (tracker.weight for tracker in map(find_tracker, tensors) if tracker)
    return next((w.tiling.order for w in weights if isinstance(w, ShardedWeight)), None)


@contextlib.contextmanager
def together_if_sharded(tensors: Iterable[torch.Tensor], what: str) -> Iterator[None]:
    """Around a change to the shards, which is made on all ranks or on none."""
    if (order := order_of(tensors)) is None:
        yield
        return
    with order.unbroken, order.together(what):
        yield


@contextlib.contextmanager
def unbroken_if_sharded(tensors: Iterable[torch.Tensor], what: str) -> Iterator[None]:
    """Around something that Ctrl-C lets every rank finish, or none begin."""
    if (order := order_of(tensors)) is None:
        yield
        return
    with order.unbroken:
        order.meet(what)
        yield
