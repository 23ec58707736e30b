"""A parameter's gradient, as the engine holds it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._native import Access
from .._torch import interop, private
from . import aside
from .holder import Occupant
from .tiled import RowwiseTensor
from .tiling import Tile
from .weight import Weight

aten = torch.ops.aten


class Gradient(Occupant):
    """One gradient, from the backward pass that made it until nothing refers to it."""

    _is_current = False

    def __init__(self, weight: Weight) -> None:
        super().__init__(f"the gradient of {weight.name}", weight.like, weight.tiling)
        self._exposes_on = self.device  # For the kernel of a fused optimizer.

    def __del__(self) -> None:
        if self._is_current:
            self._clear()

    def move_in(self) -> None:
        """Takes the engine's place, which Ctrl-C may have kept the last gradient from clearing."""
        self._clear()
        self._is_current = True

    def move_out(self) -> None:
        if self._is_current:
            self.leave_behind(list(self.tensors.values()))
            self._clear()
            self._is_current = False

    def add(self, values: torch.Tensor) -> None:
        tiling = self.tiling
        tiling.note_change()
        if tiling.is_tiled and not isinstance(values, RowwiseTensor):
            values = values.to_dense()
        for tile in tiling.tiles:
            part = (
                values.compute(tile.rows) if isinstance(values, RowwiseTensor) else tile.of(values)
            )
            part = interop.conform(part, tile.of(self.like), self.device)
            tiling.handle.accumulate_gradient(tile.id, part.data_ptr(), tiling.stream)

    def lease(self, access: Access) -> torch.Tensor:
        if access != Access.READ:
            self.tiling.note_change()
        access = Access.READ if self.tiling.is_tiled else access
        return self.tiling.assemble(lambda tile: self._lease_tile(tile, access))

    def commit(self, whole: torch.Tensor) -> None:
        if self.tiling.is_tiled:
            self.overwrite(whole)

    def overwrite(self, values: torch.Tensor) -> None:
        self._clear()
        self.add(values)

    def in_a_file(self) -> torch.Tensor:
        return aside.in_a_file(self.lease(Access.READ), self.tiling.handle.pool.folder)

    def lasting(self) -> torch.Tensor:
        return self.set_aside().cpu()

    def norm(self) -> float:
        tiling = self.tiling
        return math.hypot(*(tiling.handle.gradient_norm(i, tiling.stream) for i in tiling.indices))

    def is_finite(self) -> bool:
        """Reads all that this process has of it."""
        tiles = self.tiling.tiles
        return all(self._lease_tile(tile, Access.READ).isfinite().all() for tile in tiles)

    def shortcut(
        self, operator: private.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Accumulating, clipping, unscaling and zeroing move no more data than they must."""
        if dtype := self.norm_dtype(operator, args, kwargs):
            norm = self.norm()
            # The engine's fp32 squares may overflow where the norm itself does not.
            if norm <= torch.finfo(dtype).max:
                result = torch.full((), norm, dtype=dtype, device=self.device)
                return result if isinstance(args[0], torch.Tensor) else [result]
            return NotImplemented
        if operator in ZEROINGS:
            self._clear()
        elif operator is aten.add_.Tensor and not kwargs and self._has_its_shape(args[1]):
            self.add(args[1])
        elif operator in SCALINGS and math.isfinite(factor := _number(args[1])):
            self._scale(factor)
        elif operator is private.UNSCALE_GRADIENTS and math.isfinite(self.norm()):
            self._scale(float(args[2]))
        else:
            return NotImplemented
        return args[0] if isinstance(args[0], torch.Tensor) else None

    @classmethod
    def shortcut_all(
        cls, operator: private.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Clipping holds up the update, so it gets by with one transfer each way."""
        gradients: list[Gradient] = [tensor.holder for tensor in args[0]]
        if operator in SCALINGS and math.isfinite(factor := _number(args[1])):
            for gradient in gradients:
                gradient._scale(factor)
            return None
        kinds = {(each.norm_dtype(operator, args, kwargs), each.device) for each in gradients}
        dtype, device = kinds.pop()
        if dtype and not kinds:
            norms = [gradient.norm() for gradient in gradients]
            if sum(norms) <= torch.finfo(dtype).max:
                return list(torch.tensor(norms, dtype=dtype, device=device).unbind())
        return NotImplemented

    def norm_dtype(
        self, operator: private.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> torch.dtype | None:
        """The result's, if the call asks for the 2-norm of the whole."""
        settings, dtype = tuple(args[1:]), kwargs.get("dtype")
        if operator is private.FOREACH_NORM and len(settings) == 2:
            settings, dtype = settings[:1], args[2]
        return dtype or self.like.dtype if operator in _NORMS and settings in ((), (2,)) else None

    def _lease_tile(self, tile: Tile, access: Access) -> torch.Tensor:
        tiling, index = self.tiling, tile.id
        memory, scale = tiling.handle.fetch_gradient(index, access, tiling.stream)
        values = interop.as_tensor(memory, tiling.layouts[index])
        return values if scale == 1 else values * scale

    def _clear(self) -> None:
        self.tiling.note_change()
        for index in self.tiling.indices:
            self.tiling.handle.clear_gradient(index)

    def _scale(self, factor: float) -> None:
        self.tiling.note_change()
        for index in self.tiling.indices:
            self.tiling.handle.scale_gradient(index, factor)

    def _has_its_shape(self, other: Any) -> bool:
        like = self.like
        return isinstance(other, torch.Tensor) and (other.shape, other.dtype) == (
            like.shape,
            like.dtype,
        )


_NORMS = (aten.linalg_vector_norm.default, private.FOREACH_NORM)
ZEROINGS = (aten.zero_.default, private.FOREACH_ZERO)
SCALINGS = (aten.mul_.Tensor, aten.mul_.Scalar, *private.FOREACH_SCALINGS)


def _number(value: Any) -> float:
    """The value of a scalar, or NaN for anything else."""
    return math.nan if isinstance(value, torch.Tensor) and value.dim() > 0 else float(value)
