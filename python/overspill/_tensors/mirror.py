"""Memory that a script can write without PyTorch's knowing, kept equal to the engine's values."""

import torch

from .. import _native
from .._torch import private
from .._torch.aliases import has_other_users


class Mirror:
    """A NumPy array's memory, for instance. Its checksum tells when it has been written."""

    def __init__(self, values: torch.Tensor, is_lease: bool = False) -> None:
        self.values = values.detach() if values.requires_grad else values
        self.is_lease = is_lease  # It is the engine's own memory.
        self._checksum = _checksum_of(self.values)

    def is_in_use(self) -> bool:
        return has_other_users(self.values)

    def was_written(self) -> bool:
        return _checksum_of(self.values) != self._checksum

    def has_left(self) -> bool:
        """Once it was written: whether that has parted it from the engine's values."""
        return False

    def accept(self) -> None:
        """The engine has what it holds."""
        self._checksum = _checksum_of(self.values)

    def refresh(self, values: torch.Tensor) -> None:
        with private.inference_mode(self.values.is_inference()), torch.no_grad():
            self.values.data.copy_(values)
        self.accept()


def can_mirror(values: torch.Tensor) -> bool:
    return (
        type(values) is torch.Tensor
        and values.layout == torch.strided
        and not values.is_neg()
        and not any(
            size > 1 and not step for size, step in zip(values.shape, values.stride(), strict=True)
        )
    )


def _checksum_of(values: torch.Tensor) -> int:
    """Taking a NumPy array also keeps the storage from being resized."""
    flat = private.in_memory_order(values).contiguous().view(-1)
    return _native.checksum(private.stock_numpy(flat.view(torch.uint8).cpu()), 0)
