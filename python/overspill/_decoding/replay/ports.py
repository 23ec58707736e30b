"""Moving the work at a graph's edges into the graph, since each launch costs the host dearly.

Its first kernel fetches the call's arguments, and its last fills the call's results. The host only
writes their addresses in a table. So it does for the cache, where attention is the engine's own.
"""

import copy
import dataclasses
import functools
import itertools
import math
import struct
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..._native import MOST_PORTS
from ..._pool import Handle
from ..._torch import dispatch, private
from .attention import attend, can_attend, own_attention_forward
from .caches import PAST_WORDS, GrowingLayer, update_cache
from .program import Geometry, Kind, Program, Step, Value, mapped, values_in

_Layout = tuple[Geometry, torch.dtype]
_WORD = struct.Struct("Q")
_POLL_SECONDS = 300e-6


class _Ports:
    """The table has the call's number, the past tokens, the arguments and then the results."""

    def __init__(self, handle: Handle, inputs: list[_Layout], outputs: list[_Layout]) -> None:
        self._handle, self._device = handle, handle.pool.device
        self._inputs, self._outputs = inputs, outputs
        self._words = words = 1 + PAST_WORDS + len(inputs) + len(outputs)
        self._format = struct.Struct(f"{words}Q")
        self._calls = 0
        self._stream = (
            torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        )
        self._host_table = torch.zeros(
            words + 1, dtype=torch.int64, device="cpu", pin_memory=self._stream is not None
        )
        self._memory = self._host_table.numpy().data
        self._table = torch.zeros(words, dtype=torch.int64, device=self._device)
        self.past_address = dispatch.address(self._table) + _WORD.size
        self.growing: GrowingLayer | None = None

    def __del__(self) -> None:
        if self._calls:
            self._await_last_call()

    def fill(self, cache: Any, mask: Any, *arguments: torch.Tensor) -> list[torch.Tensor]:
        """Returns the tensors that the results will be in."""
        self._await_last_call()
        results = self._allocate(self._outputs)
        past = self.growing.extend(cache, mask) if self.growing else (0,) * PAST_WORDS
        self._calls += 1
        addresses = map(dispatch.address, (*arguments, *results))
        self._format.pack_into(self._memory, 0, self._calls, *past, *addresses)
        return results

    def fetch(self) -> list[torch.Tensor]:
        copies = self._allocate(self._inputs)
        self._pass(copies, 1 + PAST_WORDS, is_last=False)
        return copies

    def deliver(self, *results: torch.Tensor) -> None:
        self._pass(results, 1 + PAST_WORDS + len(self._inputs), is_last=True)

    def _allocate(self, layouts: list[_Layout]) -> list[torch.Tensor]:
        device = self._device
        return [torch.empty_strided(g[0], g[1], dtype=dtype, device=device) for g, dtype in layouts]

    def _pass(self, own: Sequence[torch.Tensor], first_word: int, is_last: bool) -> None:
        self._handle.pass_ports(
            dispatch.address(self._host_table),
            dispatch.address(self._table),
            self._words,
            is_last,
            first_word,
            [(dispatch.address(each), each.nbytes) for each in own],
            private.current_stream(self._device),
        )

    def _await_last_call(self) -> None:
        """This keeps Python at most a token ahead. Waiting for the stream would empty it."""
        while self._stream is not None and self._memory[self._words] != self._calls:
            if self._stream.query():  # The call was cut short.
                return
            time.sleep(_POLL_SECONDS)


class Ported(NamedTuple):
    program: Program
    # Given a call's arguments: whether its cache and mask are of the kinds that the graph handles.
    suits: Callable[[Sequence[Any]], bool] | None = None
    # The recorded call's arguments, but with a copy of its cache as that was before the call.
    rehearsal: Sequence[Any] | None = None


def with_ports(program: Program, handle: Handle, arguments: Sequence[Any]) -> Ported:
    def has_port(value: Value) -> bool:
        return value.number in program.layouts and _is_dense(program.geometry(value))

    captured = [step for step in program.steps if step.kind is not Kind.BREAK]
    read = sorted({value.number for step in captured for value in step.reads()})
    inputs = [Value(n) for n in read if n < program.arguments and has_port(Value(n))][:MOST_PORTS]
    returned = dict.fromkeys(values_in(program.result))
    outputs = [v for v in returned if v.number >= program.arguments and has_port(v)][:MOST_PORTS]
    layouts = [
        [(program.geometry(v)._replace(offset=0), program.dtype(v)) for v in each]
        for each in (inputs, outputs)
    ]
    ports = _Ports(handle, *layouts)
    numbers = (value.number for step in program.steps for value in values_in(step.results))
    fresh = map(Value, itertools.count(max((*numbers, *program.layouts, program.arguments)) + 1))
    copies, results = ({value: next(fresh) for value in each} for each in (inputs, outputs))

    def fetched(thing: Any) -> Any:
        own = copies.get(Value(thing.number)) if isinstance(thing, Value) else None
        return thing if own is None else Value(own.number, thing.view)

    steps, cache, mask, suits, rehearsal = program.steps, None, None, None, None
    if (at := _own_attention(program, arguments)) is not None:
        update, attention = steps[at : at + 2]
        cache, key, value, index = update.args[:4]
        query, mask = attention.args[1], attention.args[4]
        like = torch.empty(0, dtype=program.dtype(key), device=handle.pool.device)
        growing = GrowingLayer(index, program.geometry(key).shape, like)
        suits = functools.partial(_suits, growing, cache.number, mask and mask.number)
        rehearsal = list(arguments)
        rehearsal[cache.number] = _before_the_call(arguments[cache.number], index)
        if suits(rehearsal):
            ports.growing = growing
            kernel = functools.partial(
                attend, handle, attention.kwargs.get("scaling"), ports.past_address
            )
            own = Step(Kind.KERNELS, kernel, (query, key, value), {}, attention.results[0])
            steps = [*steps[:at], own, *steps[at + 3 :]]  # The third gave the result its strides.
        else:
            suits = rehearsal = None
    steps = [
        Step(Kind.BREAK, ports.fill, (cache, mask, *inputs), {}, tuple(results.values())),
        Step(Kind.KERNELS, ports.fetch, (), {}, tuple(copies.values())),
        *(step if step.kind is Kind.BREAK else step.with_operands(fetched) for step in steps),
        Step(Kind.KERNELS, ports.deliver, tuple(outputs), {}, None),
    ]
    result = mapped(lambda v: results.get(v, v) if isinstance(v, Value) else v, program.result)
    return Ported(dataclasses.replace(program, steps=steps, result=result), suits, rehearsal)


def _suits(growing: GrowingLayer, cache: int, mask: int | None, arguments: Sequence[Any]) -> bool:
    return growing.suits(arguments[cache], None if mask is None else arguments[mask])


def _is_dense(geometry: Geometry) -> bool:
    steps = sorted((stride, size) for size, stride in zip(*geometry[:2], strict=True) if size != 1)
    sizes = [size for _, size in steps]
    return all(stride == math.prod(sizes[:at]) for at, (stride, _) in enumerate(steps))


def _own_attention(program: Program, arguments: Sequence[Any]) -> int | None:
    """Where the cache's only update is, if its results go to the engine's attention alone."""
    steps = program.steps
    found = [at for at, step in enumerate(steps) if step.function is update_cache]
    if len(found) != 1 or found[0] + 2 >= len(steps):
        return None
    update, attention = steps[found[0] : found[0] + 2]
    if attention.function is not own_attention_forward or attention.seen is None:
        return None
    _, query, keys, values, mask = attention.args
    others = [(s.args, s.kwargs) for s in steps if s is not attention], program.result
    given = attention.seen[0]
    is_plain = (
        len(update.args) >= 4
        and type(update.args[3]) is int
        and update.results == (keys, values)
        and not {keys, values} & {*values_in(others)}
        and (mask is None or (mask.view is None and mask.number < program.arguments))
        and can_attend(
            given[0], given[1], given[2], mask and arguments[mask.number], attention.kwargs
        )
    )
    if not is_plain:
        return None
    shape = (*given[1].shape[:2], 1, given[1].shape[3])
    newest = [(program.geometry(each), program.dtype(each)) for each in update.args[1:3]]
    alike = (
        g.shape == shape and g.strides[3] == 1 and t == program.dtype(query) for g, t in newest
    )
    return found[0] if all(alike) else None


def _before_the_call(cache: Any, index: int) -> Any:
    """A copy whose layer lacks its last token. Nothing suits it if there is no such layer."""
    layers = getattr(cache, "layers", None)
    if not (
        isinstance(layers, list) and isinstance(getattr(layers[index], "keys", None), torch.Tensor)
    ):
        return types.SimpleNamespace()
    earlier = copy.copy(cache)
    earlier.layers = list(layers)
    layer = earlier.layers[index] = copy.copy(layers[index])
    layer.keys, layer.values = layer.keys[..., :-1, :], layer.values[..., :-1, :]
    return earlier
