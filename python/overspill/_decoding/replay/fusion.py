"""Finding chains of operators in a program that one kernel can stand for."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from ..._native import Chain, Fused
from ..._pool import Handle
from ..._torch import dispatch
from .fused_kernels import describe, gates_alike, kernel, order_of_sums
from .program import Geometry, Kind, Program, Step, Value, values_in
from .states import change_state

aten = torch.ops.aten


class _NoMatch(Exception):
    pass


def fused(program: Program, handle: Handle) -> Program:
    steps = list(map(_Finder(program, handle).next_step, program.steps))
    return dataclasses.replace(program, steps=_without_unused(steps, program.result))


def _without_unused(steps: list[Step], result: Any) -> list[Step]:
    wanted, kept = {value.number for value in values_in(result)}, []
    for step in reversed(steps):
        made = {value.number for value in values_in(step.results)}
        if step.kind is not Kind.OPERATOR or made & wanted:
            kept.append(step)
            wanted.update(value.number for value in step.reads())
    return kept[::-1]


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _is_contiguous(geometry: Geometry) -> bool:
    shape, strides, _ = geometry
    return all(n == 1 or strides[at] == math.prod(shape[at + 1 :]) for at, n in enumerate(shape))


class _Finder:
    """Each pattern starts from a chain's last result, and raises _NoMatch if it does not fit."""

    def __init__(self, program: Program, handle: Handle) -> None:
        self._program, self._handle = program, handle
        self._makers: dict[Value, Step] = {}

    def next_step(self, step: Step) -> Step:
        """Give it each step in turn. It returns that, or a kernel for the chain that it ends."""
        if step.kind is Kind.WRITE or step.function is change_state:
            self._makers.clear()  # A fused kernel would read its operands too late.
        elif step.kind is Kind.OPERATOR and isinstance(step.results, Value):
            self._makers[step.results] = step
            patterns = self._norm, self._rotation, self._gate, self._scaled_sum
            for pattern, swaps in itertools.product(patterns, (False, True)):
                with contextlib.suppress(_NoMatch):
                    return pattern(step.results, swaps)
        return step

    def _is(self, value: Any, operator: Any) -> bool:
        step = self._makers.get(value) if isinstance(value, Value) else None
        return step is not None and step.function is dispatch.entry_of(operator)

    def _args(self, value: Any, operator: Any, count: int) -> tuple[Any, ...]:
        """Of the step that made `value`, which must be this operator with no other options."""
        _require(self._is(value, operator))
        step = self._makers[value]
        # The result of a cast shows all that its options did.
        _require(len(step.args) == count and (not step.kwargs or operator is aten._to_copy.default))
        return step.args

    def _factors(self, value: Any, swaps: bool = False) -> tuple[Value, Value]:
        first, second = self._args(value, aten.mul.Tensor, 2)
        _require(isinstance(first, Value) and isinstance(second, Value))
        return (second, first) if swaps else (first, second)

    def _before_cast(self, value: Value) -> Value:
        is_cast = self._is(value, aten._to_copy.default)
        return self._args(value, aten._to_copy.default, 1)[0] if is_cast else value

    def _step(self, result: Value, description: Fused, *operands: Value) -> Step:
        program = self._program
        run = kernel(self._handle, description, program.geometry(result), program.dtype(result))
        bases = tuple(Value(each.number) for each in operands)
        return Step(Kind.OPERATOR, run, bases, {}, result)

    def _describe(self, chain: Chain, result: Value, *operands: Value) -> Fused:
        program = self._program
        layouts = [(program.geometry(each), program.dtype(each).itemsize) for each in operands]
        found = describe(chain, program.dtype(result), program.geometry(result), layouts)
        if found is None:
            raise _NoMatch
        return found

    def _dtypes(self, *values: Value) -> Iterator[torch.dtype]:
        return map(self._program.dtype, values)

    def _norm(self, result: Value, swaps: bool) -> Step:
        """weight * (x * rsqrt(mean(x ** 2) + eps)) in fp32, cast before or after the weight."""
        geometry, dtype = self._program.geometry, self._program.dtype
        weighted = self._before_cast(result)
        weight, narrowed = self._factors(weighted, swaps)
        scaled = self._before_cast(narrowed)
        wide, scale = self._factors(scaled)
        (shifted,) = self._args(scale, aten.rsqrt.default, 1)
        mean, epsilon = self._args(shifted, aten.add.Tensor, 2)
        squares, dimensions, keeps = self._args(mean, aten.mean.dim, 3)
        base, power = self._args(squares, aten.pow.Tensor_Scalar, 2)
        x, shape = self._before_cast(wide), geometry(result).shape
        _require(base == wide and power == 2 and keeps and dimensions in ([-1], [len(shape) - 1]))
        _require(isinstance(epsilon, float) and geometry(weight).shape == shape[-1:])
        _require(geometry(x).shape == shape and _is_contiguous(geometry(squares)))
        _require(dtype(wide) == torch.float32 and dtype(x) == dtype(result))
        _require({*self._dtypes(weight, narrowed)} <= {dtype(x), torch.float32})
        description = self._describe(Chain.NORMALIZE, result, x, weight)
        description.set_norm(epsilon, narrowed != scaled, dtype(weight) != dtype(x))
        if order := order_of_sums(self._handle, shape):
            description.set_order(*order)
            return self._step(result, description, x, weight)
        _require(_is_contiguous(geometry(mean)))
        return self._step(result, description, x, weight, mean)

    def _rotation(self, result: Value, swaps: bool) -> Step:
        """x * cos + cat(-x[half:], x[:half]) * sin"""
        straight, crossed = self._args(result, aten.add.Tensor, 2)[:: -1 if swaps else 1]
        (x, cos), (turned, sin) = self._factors(straight), self._factors(crossed)
        parts, dimension = self._args(turned, aten.cat.default, 2)
        shape, strides, offset = self._program.geometry(x)
        _require(len(parts) == 2 and dimension in (-1, len(shape) - 1) and shape[-1] % 2 == 0)
        half = (*shape[:-1], shape[-1] // 2)
        low, high = (Value(x.number, Geometry(half, strides, offset + at)) for at in (0, half[-1]))
        _require((*self._args(parts[0], aten.neg.default, 1), parts[1]) == (high, low))
        _require(len({*self._dtypes(result, x, cos, sin)}) == 1)
        return self._step(result, self._describe(Chain.ROTATE, result, x, cos, sin), x, cos, sin)

    def _gate(self, result: Value, swaps: bool) -> Step:
        """silu(gate) * up"""
        activated, up = self._factors(result, swaps)
        (gate,) = self._args(activated, aten.silu.default, 1)
        _require(len({*self._dtypes(result, gate, up)}) == 1 and gates_alike(self._handle))
        return self._step(result, self._describe(Chain.GATE, result, gate, up), gate, up)

    def _scaled_sum(self, result: Value, swaps: bool) -> Step:
        """x + y * factor, as in a scaled residual or an adapter."""
        x, scaled = self._args(result, aten.add.Tensor, 2)[:: -1 if swaps else 1]
        y, factor = self._args(scaled, aten.mul.Tensor, 2)
        _require(isinstance(x, Value) and isinstance(y, Value) and isinstance(factor, float))
        _require(len({*self._dtypes(result, x, y)}) == 1)
        description = self._describe(Chain.ADD_SCALED, result, x, y)
        description.set_factor(factor)
        return self._step(result, description, x, y)
