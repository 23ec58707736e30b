"""An address that a script was given."""

from numbers import Integral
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

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """NumPy does the sum itself if it is called, or if its integer is on the left."""
        plain = (int(each) if isinstance(each, Pointer) else each for each in inputs)
        result = getattr(ufunc, method)(*plain, **kwargs)
        call, is_first = (ufunc.__name__, method), inputs[0] is self
        is_offset = call == ("add", "__call__") or (call == ("subtract", "__call__") and is_first)
        return self._moved(result, inputs[1 if is_first else 0]) if is_offset else result

    def _moved(self, address: Any, offset: Any) -> Any:
        is_address = isinstance(address, Integral) and not isinstance(offset, Pointer)
        return Pointer(int(address), self.owner) if is_address else address
