"""A parameter's values, as the engine holds them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._native import Access, BudgetError, Error, Field
from .._torch import cast_cache, interop, private
from .holder import Held
from .mirror import Mirror
from .stored import StoredTensor
from .tiling import Tile, Tiling


class Cast:
    """A weight in another dtype that a backward pass needs. It can be made again until a change."""

    def __init__(self, values: torch.Tensor, is_current: Callable[[], bool]) -> None:
        self.values: torch.Tensor | None = values
        self.dtype = values.dtype
        self.is_current = is_current
        self.is_lost = False


class Weight(Held):
    is_encoded = False
    # The cache in which plain PyTorch may have a cast of it, and whether it has changed since.
    cached_in: cast_cache.Marker | None = None
    has_changed = False

    def __init__(self, name: str, tiling: Tiling) -> None:
        super().__init__(name, tiling.like, tiling)
        self._before_edit: torch.Tensor | None = None
        self.layout = tiling.layouts[tiling.first]
        self.casts: weakref.WeakSet[Cast] = weakref.WeakSet()

    def check_changeable(self) -> None:
        """Raises if it can be neither trained nor written."""

    def drop_casts(self) -> None:
        """Its block has ended, and did not change it."""
        for cast in self.casts or ():
            cast.values = None

    def make_casts(self, fetch: Callable[[], torch.Tensor]) -> None:
        """Again, because it may change, and a backward pass must get what its forward pass used."""
        for cast in self.casts or ():
            if cast.values is None and cast.is_current():
                cast.values = fetch().to(cast.dtype)

    def note_use(self, cache: cast_cache.Marker) -> None:
        if self.cached_in is not cache:
            self.cached_in, self.has_changed = cache, False

    def is_outdated_in(self, cache: cast_cache.Marker | None) -> bool:
        return self.has_changed and cache is not None and self.cached_in is cache

    def may_be_cached(self) -> bool:
        if self.cached_in is not None and not cast_cache.has(self.cached_in):
            self.cached_in = None
        return self.cached_in is not None

    def keep_casts(self, is_certain: bool = True) -> None:
        """It is changing, so they can never be dropped again."""
        self.has_changed |= is_certain
        if self.casts:
            if self.is_sharded:  # Only some ranks may need them, and those cannot gather alone.
                for cast in self.casts:
                    cast.is_lost = cast.values is None
            else:
                self.make_casts(lambda: self.lease(Access.READ))
            self.casts.clear()

    def lease_tile(self, tile: Tile, access: Access = Access.READ) -> torch.Tensor:
        tiling, index = self.tiling, tile.id
        memory = tiling.handle.fetch_weight(index, access, tiling.stream, private.in_backward())
        if not memory:  # It is read in parts, and there is no room for the whole.
            return tile.of(tiling.snapshot(Field.WEIGHT)).to(self.device)
        return interop.as_tensor(memory, tiling.layouts[index])

    def lease(self, access: Access) -> torch.Tensor:
        tiling = self.tiling
        if access != Access.READ:
            self.keep_casts(is_certain=access == Access.WRITE)
            tiling.note_change()
        compares = access == Access.WRITE and tiling.has_master_extra
        access = Access.READ if tiling.is_tiled else Access.MAY_WRITE if compares else access
        values = tiling.assemble(lambda tile: self.lease_tile(tile, access))
        if compares:
            self._before_edit = values.clone()
        return values

    def commit(self, whole: torch.Tensor) -> None:
        """An edit restarts the fp32 masters of only the elements that it changed.

        Otherwise a mask applied after every step would erase all updates too small for 16 bits.
        """
        before, self._before_edit = self._before_edit, None
        extra = None if before is None else self.tiling.snapshot(Field.MASTER_EXTRA)
        if self.tiling.is_tiled:
            self.tiling.write(Field.WEIGHT, whole)
        if before is not None and extra is not None:
            self.tiling.write(Field.MASTER_EXTRA, extra.masked_fill_(whole.ne(before).cpu(), 0))

    def in_a_file(self) -> torch.Tensor:
        return self.tiling.snapshot(Field.WEIGHT)

    def addressable(self) -> torch.Tensor:
        if self._mirror_on(interop.CPU) or not self.is_at_hand():
            return super().addressable()
        self.pull()
        return self.tiling.pin(self.watched(self.lease(Access.READ)))

    def lastingly_addressable(self) -> torch.Tensor:
        """A copy where the model computes, which unlike a slot of the window can be kept."""
        tiling = self.tiling
        if self.device == interop.CPU:
            return self.addressable()
        if (mirror := self._mirror_on(self.device)) is None:
            budget, size = tiling.handle.report().budget_bytes["gpu"], self.like.nbytes
            if tiling.pinned_gpu_bytes() + size > max(budget // 2, 2 * size):
                raise BudgetError(f"there is no room for a copy of {self.name}")
        self.pull()
        return tiling.pin(self.aliased() if mirror is None else mirror.values.detach())

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """The whole, given the storage of a lease."""
        with private.inference_mode(False):
            empty = torch.empty(0, dtype=self.like.dtype, device=storage.device)
            return empty.set_(storage, 0, self.like.shape, self.like.stride())

    def watched(self, lease: torch.Tensor) -> torch.Tensor:
        """Leased memory, of which any change is kept."""
        for mirror in self.mirrors:
            if mirror.is_lease and mirror.values.data_ptr() == lease.data_ptr():
                if private.storage_identity(mirror.values) != private.storage_identity(lease):
                    return mirror.values.detach()
                return lease
        self.add_mirror(Mirror(lease.detach(), is_lease=True))
        return lease

    def is_memory_in_use(self, bound: torch.Tensor | None) -> bool:
        """Whether a script has the engine's own memory, other than through the running block."""
        if not self.mirrors:
            return False
        self.tiling.unpin()
        if all(each.is_parameter for each in self.tensors.values()):
            self.kept = {}  # Nothing else would keep the old values.
        self.drop_unused_mirrors()
        leases = {private.storage_identity(each.values) for each in self.mirrors if each.is_lease}
        return bool(leases if bound is None else leases - {private.storage_identity(bound)})

    def for_a_kernel(self) -> torch.Tensor:
        def fetch() -> torch.Tensor:
            values = self.lease(Access.READ)
            # A lease that is kept would take the room of the weights that come next.
            is_resident = self.tiling.handle.is_resident(self.tiling.first)
            return self.watched(values if is_resident else values.clone())

        self.pull()
        return self.tiling.keep_for_a_kernel(fetch)

    def is_at_hand(self) -> bool:
        """Whether the host can use it where it lives."""
        tiling = self.tiling
        return (
            tiling.device == interop.CPU
            and not tiling.is_tiled
            and tiling.handle.is_resident(tiling.first)
        )

    def lasting(self, folder: str = "") -> torch.Tensor:
        self.pull()
        if self.is_at_hand():
            return self.lease(Access.READ)
        return self.tiling.snapshot(Field.WEIGHT, folder)

    def shortcut(
        self, operator: private.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Loading new values need not fetch the old ones."""
        if operator is private.CAST and kwargs.get("dtype") in (torch.bfloat16, torch.float16):
            note_cast(args[0])
        copies = operator is torch.ops.aten.copy_.default and type(args[1]) is torch.Tensor
        if copies and not self.tiling.has_master_extra:
            self.keep_casts()
            self.tiling.write(Field.WEIGHT, args[1].expand(self.like.shape))
            return args[0]
        return NotImplemented


def weight_behind(value: Any) -> Weight | None:
    """The weight that `value` stands for, in whole or in part, if it does."""
    holder = value.holder if isinstance(value, StoredTensor) else None
    return holder if isinstance(holder, Weight) else None


def note_cast(value: Any) -> None:
    """Autocast is casting an operand, which may stand for a parameter that it would cache."""
    if (weight := weight_behind(value)) is None or value.cast_cache is None:
        return
    if weight.is_outdated_in(value.cast_cache):
        raise Error(
            f"{weight.name} has changed since it was used in this autocast block, so plain PyTorch "
            "would compute with its cached copy of the old values, which overspill does not keep. "
            "End the block before the step or the write, or pass cache_enabled=False."
        )
    weight.note_use(value.cast_cache)
