"""A parameter's values, as the engine holds them."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _interop as interop
from . import _torch_private as private
from ._native import Access, Field
from ._place import Place, Tile
from ._stored import Holder


class Weight(Holder):
    def __init__(self, name: str, place: Place) -> None:
        self.name = name
        self.place = place
        self.like = place.like
        self.device = place.device
        self.layout = place.layouts[place.first]

    def lease_tile(self, tile: Tile, access: Access = Access.READ) -> torch.Tensor:
        place, index = self.place, tile.index_in_engine
        memory = place.engine.fetch_weight(index, access, place.stream, private.in_backward())
        return interop.as_tensor(memory, place.layouts[index])

    def lease(self, access: Access) -> torch.Tensor:
        access = Access.READ if self.place.is_tiled else access
        return self.place.assemble(lambda tile: self.lease_tile(tile, access))

    def commit(self, whole: torch.Tensor) -> None:
        if self.place.is_tiled:
            self.place.write(Field.WEIGHT, whole)

    def is_at_hand(self) -> bool:
        """Whether the host can use it where it lives."""
        place = self.place
        return (
            place.device == interop.CPU
            and not place.is_tiled
            and place.engine.is_resident(place.first)
        )

    def lasting(self, folder: str = "") -> torch.Tensor:
        if self.is_at_hand():
            return self.lease(Access.READ)
        return self.place.snapshot(Field.WEIGHT, folder)

    def shortcut(
        self, operator: private.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Loading new values need not fetch the old ones."""
        if operator is torch.ops.aten.copy_.default and type(args[1]) is torch.Tensor:
            self.place.write(Field.WEIGHT, args[1].expand(self.like.shape))
            return args[0]
        return NotImplemented
