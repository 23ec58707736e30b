"""The values inside a ReLU layer, which are computed only if something other than it uses them."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch.nn import functional

from .._torch import private
from .._torch.opaque import unrecorded
from .._torch.patches import unpatched

_METADATA = frozenset({"device", "dim", "dtype", "ndim", "numel", "shape", "size"})
_RELUS = functional.relu, torch.relu, torch.Tensor.relu
_PRODUCTS = torch.mul, torch.Tensor.mul, torch.Tensor.__mul__
_NOT_COMPUTED = (
    "overspill computes the values inside a sparse layer only when they are used, and cannot see "
    "this use. Call .clone() on them first, or load the model with sparse='off'."
)


class Term(enum.Enum):
    FIRST = enum.auto()  # first(x)
    UP = enum.auto()  # up(x)
    FIRING = enum.auto()  # relu(first(x))
    GATED = enum.auto()  # relu(first(x)) * up(x)


class Postponed(torch.Tensor):
    """The layer's next operation gives another. Any other makes it an ordinary tensor first."""

    call: LayerCall
    term: Term
    inputs: torch.Tensor  # The x of its term.
    compute: Callable[[], torch.Tensor]
    autocast: torch.dtype | None  # What was in force when it was asked for.

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        function, kwargs = unpatched(function), kwargs or {}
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
        if function in _RELUS and other is None and self.term is Term.FIRST:
            term = Term.FIRING
        elif function in _PRODUCTS and self._is_gated_by(other):
            term = Term.GATED
        elif function is torch.Tensor.to and self._is_models_dtype(other):
            term, dtype = self.term, other
        else:
            return None
        return self.call.postpone(
            term, self.inputs, self.shape, dtype, lambda: function(self, *others, **kwargs)
        )

    def _is_models_dtype(self, other: Any) -> TypeGuard[torch.dtype]:
        """T5 casts to that of its last matrix, which it may keep in fp32."""
        return other is not self.dtype and (other is torch.float32 or other is self.inputs.dtype)

    def _is_gated_by(self, other: Any) -> bool:
        return (
            isinstance(other, Postponed)
            and other.call is self.call
            and other.dtype == self.dtype
            and {self.term, other.term} == {Term.FIRING, Term.UP}
            and _are_same(self.inputs, other.inputs)
        )


@unrecorded  # A replay is of the code that packing found to give both the same inputs.
def _are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """By value, since a change through `.data` or in inference mode leaves no other trace."""
    return (one.shape, one.dtype) == (other.shape, other.dtype) and (
        torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
    )


def autocast_dtype(inputs: torch.Tensor) -> torch.dtype | None:
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


class LayerCall:
    """The postponed values of one call of a layer."""

    def __init__(self) -> None:
        self.followed_formula = False  # The last matrix was handed what the pack stands for.
        self._values: list[weakref.ref[Postponed]] = []

    @unrecorded
    def postpone(
        self,
        term: Term,
        inputs: torch.Tensor,
        shape: Sequence[int],
        dtype: torch.dtype,
        compute: Callable[[], torch.Tensor],
    ) -> Postponed:
        value = private.make_subclass(Postponed, inputs.new_empty((), dtype=dtype).expand(shape))
        # Some functions, such as `torch.tensor`, do not ask `__torch_function__`.
        private.forbid_memory_access(value, _NOT_COMPUTED)
        value.call, value.term, value.inputs, value.compute = self, term, inputs, compute
        value.autocast = autocast_dtype(inputs)
        self._values.append(weakref.ref(value))
        return value

    def compute_all(self) -> None:
        """All that are still held, in order, since the caller may go on to change one in place."""
        while self._values:
            if (value := self._values[0]()) is not None:
                with (
                    private.inference_mode(private.is_inference(value)),
                    torch.no_grad(),
                    torch.autocast(value.device.type, value.autocast, value.autocast is not None),
                ):
                    private.set_data(value, value.compute())
                vars(value).clear()
                value.__class__ = torch.Tensor  # type: ignore[assignment]
            del self._values[0]
