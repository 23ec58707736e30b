"""Room in a pool for the state of an optimizer that PyTorch runs."""

import itertools
import weakref
from collections.abc import Iterator, Sequence

import torch

from .. import _native
from .._native import Field
from .._pool import Handle, OpenPool
from .._torch import interop, private
from .holder import with_mirrors
from .stored import StoredTensor
from .tiling import Tile, Tiling, free_departed
from .weight import Weight

_NAME = "optimizer state"
LEAST_BYTES = 4096  # The engine gives anything a whole page.


class StateStore:
    """To the engine its tensors are weights, which get their homes after all others."""

    def __init__(self, pool: OpenPool) -> None:
        options = _native.ModelOptions()
        options.holds_state = True
        self.handle = Handle(pool, [], options)
        self._tiler = _native.Tiler(pool.room.tier, pool.room.bytes, [])
        self._next_id = 0
        self._tilings: dict[tuple[int, ...], weakref.ref[Tiling]] = {}  # By their tiles' ids.

    @staticmethod
    def takes(values: object) -> bool:
        return (
            type(values) is torch.Tensor
            and values.layout == torch.strided
            and values.dtype in interop.DTYPES
            and values.nbytes >= LEAST_BYTES
        )

    def reserve(self, likes: Sequence[torch.Tensor]) -> list[StoredTensor]:
        """Tensors that `fill` must be the first to use. Each call arranges the pool."""
        self.free_unused()
        likes = [torch.empty_like(each, device="meta") for each in likes]
        ids = itertools.count(self._next_id)
        tiles = [[Tile(next(ids), rows) for rows in self._rows_of(like)] for like in likes]
        specs = [
            _native.ParameterSpec(_NAME, t.of(like).numel(), interop.DTYPES[like.dtype], [], False)
            for like, own in zip(likes, tiles, strict=True)
            for t in own
        ]
        if specs:
            self.handle.add(specs, [], [])
            self._next_id += len(specs)
        device = self.handle.pool.device
        tilings = [
            Tiling(self.handle, *each, device, {}) for each in zip(tiles, likes, strict=True)
        ]
        self._tilings |= {tuple(each.indices): weakref.ref(each) for each in tilings}
        with private.inference_mode(False):
            return [StoredTensor(Weight(_NAME, each)) for each in tilings]

    def free_unused(self) -> None:
        free_departed(self.handle, self._tilings)

    def _rows_of(self, like: torch.Tensor) -> list[slice | None]:
        if not (like.is_contiguous() and self._tiler.is_oversized([like.nbytes])):
            return [None]
        step = self._tiler.rows_per_tile(like.nbytes // len(like))
        return [slice(row, row + step) for row in range(0, len(like), step)]


def fill(reserved: StoredTensor, values: torch.Tensor) -> StoredTensor:
    assert isinstance(reserved.holder, Weight)
    reserved.holder.tiling.write(Field.WEIGHT, values)
    return reserved


def is_state(tensor: StoredTensor) -> bool:
    """Whether it is all of one that `reserve` made."""
    return tensor.is_whole and tensor.holder.name.startswith(_NAME)


def follow(kept: StoredTensor, values: torch.Tensor, parameter: torch.Tensor, key: object) -> None:
    """Keeps the tensor that it was filled from equal to it, for as long as a script has that."""
    holder = kept.holder
    assert isinstance(holder, Weight)
    holder.name, holder.tiling.parameter_id = f"{_NAME} {key}", id(parameter)
    holder.follow(values)


def followed() -> Iterator[tuple[int, str, Weight]]:
    """The state that has mirrors, after its parameter's id and its key."""
    for holder in with_mirrors():
        if isinstance(holder, Weight) and holder.name.startswith(f"{_NAME} "):
            yield holder.tiling.parameter_id, holder.name.removeprefix(f"{_NAME} "), holder


def leave_others_behind(kept: StoredTensor) -> None:
    """Before it takes new values: any other tensor that stood for the old ones keeps those."""
    holder = kept.holder
    assert isinstance(holder, Weight)
    holder.leave_behind([each for each in holder.tensors.values() if each is not kept])
