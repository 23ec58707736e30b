"""The values inside a ReLU layer, which are computed only if something other than it uses them."""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from .. import _torch_private as private

_METADATA = frozenset({"device", "dim", "dtype", "ndim", "numel", "shape", "size"})
_RELUS = functional.relu, torch.relu, torch.Tensor.relu
_PRODUCTS = torch.mul, torch.Tensor.mul, torch.Tensor.__mul__


class Stage(enum.Enum):
    FIRST = enum.auto()  # first(x)
    UP = enum.auto()  # up(x)
    FIRING = enum.auto()  # relu(first(x))
    GATED = enum.auto()  # relu(first(x)) * up(x)


class Postponed(torch.Tensor):
    """The layer's next operation gives another. Any other makes it an ordinary tensor first."""

    call: LayerCall
    stage: Stage
    inputs: torch.Tensor  # The x of its stage.
    compute: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if private.function_name(function) in _METADATA:
            with private.without_torch_function():
                return function(*args, **kwargs)
        if args and isinstance(args[0], Postponed):
            result = args[0]._next(function, args[1:], kwargs)
            if result is not None:
                return result
        for value in private.tree_leaves((args, kwargs)):
            if isinstance(value, Postponed):
                value.call.compute_all()
        return function(*args, **kwargs)

    def _next(
        self, function: Callable[..., Any], others: Sequence[Any], kwargs: dict[str, Any]
    ) -> Postponed | None:
        if function is functional.dropout and kwargs.get("training") is False:
            return self
        if any(option is not False for option in kwargs.values()) or len(others) > 1:
            return None
        other, dtype = others[0] if others else None, self.dtype
        if function in _RELUS and other is None and self.stage is Stage.FIRST:
            stage = Stage.FIRING
        elif function in _PRODUCTS and self._is_gated_by(other):
            stage = Stage.GATED
        elif function is torch.Tensor.to and other is torch.float32 and dtype != other:
            stage, dtype = self.stage, other  # T5 keeps its last matrix in fp32.
        else:
            return None
        return self.call.postpone(
            stage, self.inputs, self.shape, dtype, lambda: function(self, *others, **kwargs)
        )

    def _is_gated_by(self, other: Any) -> bool:
        return (
            isinstance(other, Postponed)
            and other.call is self.call
            and other.dtype == self.dtype
            and {self.stage, other.stage} == {Stage.FIRING, Stage.UP}
            and torch.equal(self.inputs, other.inputs)
        )


class LayerCall:
    """The postponed values of one call of a layer."""

    def __init__(self) -> None:
        self._values: list[weakref.ref[Postponed]] = []

    def postpone(
        self,
        stage: Stage,
        inputs: torch.Tensor,
        shape: Sequence[int],
        dtype: torch.dtype,
        compute: Callable[[], torch.Tensor],
    ) -> Postponed:
        # Code that reaches past PyTorch's functions finds nothing that looks like a result.
        blank = inputs.new_full((), math.nan, dtype=dtype).expand(shape)
        value = private.make_subclass(Postponed, blank)
        value.call, value.stage, value.inputs, value.compute = self, stage, inputs, compute
        self._values.append(weakref.ref(value))
        return value

    def compute_all(self) -> None:
        """All that are still held, in order, since the caller may go on to change one in place."""
        while self._values:
            if (value := self._values[0]()) is not None:
                with torch.inference_mode(private.is_inference(value)), torch.no_grad():
                    private.set_data(value, value.compute())
                vars(value).clear()
                value.__class__ = torch.Tensor  # type: ignore[assignment]
            del self._values[0]
