"""An address that a script was given."""

from typing import Any

import torch


class Pointer(int):
    """It keeps its memory in use, as a view would. So does an offset from it."""

    owner: torch.Tensor

    def __new__(cls, address: int, owner: torch.Tensor) -> "Pointer":
        pointer = super().__new__(cls, address)
        pointer.owner = owner
        return pointer

    def __add__(self, offset: Any) -> Any:
        return self._moved(int(self) + offset, offset)

    __radd__ = __add__

    def __sub__(self, offset: Any) -> Any:
        return self._moved(int(self) - offset, offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def _moved(self, address: Any, offset: Any) -> Any:
        return Pointer(address, self.owner) if type(offset) is int else address
