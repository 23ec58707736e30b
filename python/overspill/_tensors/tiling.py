"""A parameter as the engine holds it: in one tile, or in several."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._native import Field, release_mapped_pages
from .._pool import Handle
from .._torch import interop, private
from .byte_moments import like_codes


class Tile(NamedTuple):
    """Rows that the engine treats as a parameter of their own."""

    id: int
    rows: slice | None  # None if the parameter is in one piece.

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if self.rows is None else whole[self.rows]


# Memory whose raw address was handed out, by parameter and by role. It is shared within a model.
Addressed = dict[int, dict[str, torch.Tensor]]


def like_field(weight: torch.Tensor, field: Field, moments_dtype: torch.dtype) -> torch.Tensor:
    """A meta tensor with the geometry and dtype of one field of this meta `weight`."""
    if field != Field.MASTER_EXTRA:
        seen_as = torch.bfloat16 if moments_dtype == torch.int8 else moments_dtype
        return weight if field == Field.WEIGHT else weight.to(seen_as)
    # Low halves are not numbers; no cast may alter them.
    return weight.view(torch.int16) if weight.dtype == torch.bfloat16 else weight.float()


def is_encoded(field: Field, moments_dtype: torch.dtype) -> bool:
    return moments_dtype == torch.int8 and field in (Field.EXP_AVG, Field.EXP_AVG_SQ)


def like_section(weight: torch.Tensor, field: Field, moments_dtype: torch.dtype) -> torch.Tensor:
    """As `like_field`, for what a checkpoint holds of it."""
    if is_encoded(field, moments_dtype):
        return like_codes(weight.numel())
    return like_field(weight, field, moments_dtype)


class Tiling:
    is_sharded = False

    def __init__(
        self,
        handle: Handle,
        tiles: Sequence[Tile],
        like: torch.Tensor,
        device: torch.device,
        addressed: Addressed,
    ) -> None:
        self.handle = handle
        self.has_master_extra = False
        self.moments_dtype = torch.float32
        self.loaded_checksum: int | None = None  # Of the weight as it was loaded, once known.
        self._addressed = addressed
        self.parameter_id = 0  # Python's, once an optimizer has state for it.
        # The holders of the optimizer state that is in the engine.
        self.state: weakref.WeakValueDictionary[Field, Any] = weakref.WeakValueDictionary()
        self.tiles = tiles
        self.like = like  # On the meta device, with the parameter's geometry and dtype.
        self.device = device
        self.indices = [tile.id for tile in tiles]
        self.first = self.indices[0]
        self.is_tiled = len(tiles) > 1
        self.layouts = {t.id: interop.layout_of(t.of(like), device) for t in tiles}

    @property
    def stream(self) -> int:
        return private.current_stream(self.device)

    def keep_addressed(self, role: str, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The same memory on each call, until the parameter changes or the model is next used."""
        if role not in self._addressed.get(self.first, {}):
            values = make()
            self._addressed.setdefault(self.first, {})[role] = values
        return self._addressed[self.first][role]

    def pin(self, values: torch.Tensor) -> torch.Tensor:
        """Keeps memory alive until the model is next used, even if the parameter changes."""
        self._addressed.setdefault(~self.first, {})[hex(values.data_ptr())] = values
        return values

    def pinned_gpu_bytes(self) -> int:
        """Of the whole model."""
        pins = (roles for key, roles in self._addressed.items() if key < 0)
        return sum(each.nbytes for roles in pins for each in roles.values() if each.is_cuda)

    def unpin(self) -> None:
        self._addressed.pop(~self.first, None)
        self.note_change()

    def keep_for_a_kernel(self, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """As `keep_addressed`, and in a backward pass only until the next function asks."""
        role = f"kernel {private.running_backward_function()}"
        for roles in list(self._addressed.values()):
            for stale in [each for each in roles if each.startswith("kernel") and each != role]:
                del roles[stale]
        return self.keep_addressed(role, make)

    def note_change(self) -> None:
        self._addressed.pop(self.first, None)

    def like_field(self, field: Field) -> torch.Tensor:
        return like_field(self.like, field, self.moments_dtype)

    def like_section(self, field: Field) -> torch.Tensor:
        return like_section(self.like, field, self.moments_dtype)

    def is_encoded(self, field: Field) -> bool:
        return is_encoded(field, self.moments_dtype)

    def start_of(self, tile: Tile) -> int:
        """In elements."""
        return 0 if tile.rows is None else int(tile.rows.start * self.like.stride(0))

    def is_as_loaded(self) -> bool:
        return all(map(self.handle.is_as_loaded, self.indices))

    def assemble(self, fetch: Callable[[Tile], torch.Tensor]) -> torch.Tensor:
        """The whole: a lease if it is in one piece, and otherwise a copy."""
        if not self.is_tiled:
            return fetch(self.tiles[0])
        whole = torch.empty_like(self.like, device=self.device)
        for tile in self.tiles:
            tile.of(whole).copy_(fetch(tile))
        return whole

    def snapshot(self, field: Field, folder: str = "") -> torch.Tensor:
        """A copy on the host that is backed by a file."""
        memory = self.handle.snapshot(self.indices, field, folder)
        return interop.as_host_tensor(memory, self.like_field(field))

    def write(self, field: Field, values: torch.Tensor) -> None:
        self.note_change()
        like = self.like_field(field)
        is_near = values.device == self.device and not self.is_encoded(field)
        where = self.device if is_near else interop.CPU
        for tile in self.tiles:
            part = interop.conform(tile.of(values), tile.of(like), where)
            self.handle.write(tile.id, field, interop.address_of(part), self.stream)
            if part.is_cpu:
                release_mapped_pages(part.data_ptr(), part.nbytes)


def free_departed(handle: Handle, tilings: dict[tuple[int, ...], weakref.ref[Tiling]]) -> None:
    """Removes the tiles of those that no longer exist. The keys are the tiles' ids."""
    for gone in [ids for ids, tiling in tilings.items() if tiling() is None]:
        del tilings[gone]
        for tile in gone:
            handle.remove(tile)
