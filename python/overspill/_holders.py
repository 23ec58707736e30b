"""A parameter's weight and gradient, as the engine holds them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from . import _interop as interop
from . import _torch_private as private
from ._native import Access, Engine, Field
from ._stored import Holder

aten = torch.ops.aten
_CPU = torch.device("cpu")


class Weight(Holder):
    def __init__(
        self, engine: Engine, index: int, name: str, like: torch.Tensor, device: torch.device
    ) -> None:
        self.engine = engine
        self.index = index
        self.name = name
        self.like = like
        self.device = device
        self.layout = interop.layout_of(like, device)

    def lease(self, access: Access) -> torch.Tensor:
        stream = private.current_stream(self.device)
        memory = self.engine.fetch_weight(self.index, access, stream, private.in_backward())
        return interop.as_tensor(memory, self.layout)

    def lasting(self, folder: str = "") -> torch.Tensor:
        if self.device == _CPU and self.engine.is_resident(self.index):
            return self.lease(Access.READ)
        memory = self.engine.snapshot(self.index, Field.WEIGHT, folder)
        assert memory is not None
        return interop.as_tensor(memory, interop.layout_of(self.like, _CPU))


class Gradient(Holder):
    """One gradient, from the backward pass that made it until nothing refers to it."""

    def __init__(self, weight: Weight) -> None:
        self.name = f"the gradient of {weight.name}"
        self.like = weight.like
        self.device = weight.device
        self._weight = weight
        self._copy: torch.Tensor | None = None

    def __del__(self) -> None:
        if self._copy is None:
            self._weight.engine.clear_gradient(self._weight.index)

    @property
    def in_engine(self) -> bool:
        return self._copy is None

    def move_out(self) -> None:
        """Takes a copy, and leaves the engine's place to the parameter's next gradient."""
        if self._copy is None:
            self._copy = self.lease(Access.READ).clone()
            self._weight.engine.clear_gradient(self._weight.index)

    def add(self, values: torch.Tensor) -> None:
        values = interop.conform(values, self.like, self.device)
        stream = private.current_stream(self.device)
        self._weight.engine.accumulate_gradient(self._weight.index, values.data_ptr(), stream)

    def lease(self, access: Access) -> torch.Tensor:
        if self._copy is not None:
            return self._copy
        stream = private.current_stream(self.device)
        memory, scale = self._weight.engine.fetch_gradient(self._weight.index, access, stream)
        values = interop.as_tensor(memory, self._weight.layout)
        return values if scale == 1 else values * scale

    def lasting(self) -> torch.Tensor:
        return self.lease(Access.READ).to(_CPU, copy=True)

    def shortcut(
        self, operator: private.Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Accumulating, clipping and zeroing move no more data than they must."""
        if self._copy is not None:
            return NotImplemented
        engine, index = self._weight.engine, self._weight.index
        if operator is aten.linalg_vector_norm.default and tuple(args[1:]) in ((), (2,)):
            norm = engine.gradient_norm(index, private.current_stream(self.device))
            dtype = kwargs.get("dtype") or self.like.dtype
            # The engine's fp32 squares may overflow where the norm itself does not.
            if norm <= torch.finfo(dtype).max:
                return torch.full((), norm, dtype=dtype, device=self.device)
        elif operator is aten.zero_.default:
            engine.clear_gradient(index)
            return args[0]
        elif operator is aten.add_.Tensor and not kwargs and self._has_its_shape(args[1]):
            self.add(args[1])
            return args[0]
        elif operator in (aten.mul_.Tensor, aten.mul_.Scalar) and math.isfinite(
            factor := _number(args[1])
        ):
            engine.scale_gradient(index, factor)
            return args[0]
        return NotImplemented

    def _has_its_shape(self, other: Any) -> bool:
        return isinstance(other, torch.Tensor) and (other.shape, other.dtype) == (
            self.like.shape,
            self.like.dtype,
        )


def _number(value: Any) -> float:
    """The value of a scalar, or NaN for anything else."""
    return math.nan if isinstance(value, torch.Tensor) and value.dim() > 0 else float(value)
