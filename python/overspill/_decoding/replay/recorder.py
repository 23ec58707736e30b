"""Turning the operators and the breaks of one ordinary call into a program."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..._native import DType, Layout, Memory
from ..._runtime.tracker import find_tracker
from ..._tensors.encoded import EncodedWeight
from ..._tensors.weight import Weight, weight_behind
from ..._torch import dispatch, private
from ..._torch.lenders import is_engines_memory
from .program import Geometry, Kind, Program, Refusal, Step, Value, mapped
from .states import COUNT, Question, ask, change_state, form_of

_PLAIN = type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout
_PLAIN_OPERANDS = (*_PLAIN, complex, torch.memory_format)
_MOST_DECODED_BYTES = 16 << 20  # Such as the biases of experts, which every replay decodes.
STREAMS = "its weights do not all fit where it computes"


class Recorder:
    """Its methods raise Refusal for whatever a replay could not repeat."""

    def __init__(
        self,
        arguments: Sequence[Any],
        own: Iterable[torch.Tensor],
        addresses: dict[Weight, int],
        device: torch.device,
    ) -> None:
        """`own` are the layer's tensors, and `addresses` are those of its resident weights."""
        self._arguments = len(arguments)
        self._own = {id(tensor): tensor for tensor in own}
        self._addresses = addresses
        self.device = device
        self._is_autocast = torch.is_autocast_enabled(device.type)
        self._steps: list[Step] = []
        self._constants: dict[int, torch.Tensor] = {}
        self._layouts: dict[int, tuple[Geometry, torch.dtype]] = {}
        self._offsets: list[int] = []  # By number: where each started in its storage.
        self._numbers: dict[int, tuple[Any, int]] = {}  # By `id`, which keeping the object pins.
        self._writable: set[int] = set()
        self._aliased: set[int] = set()
        self._blank: set[int] = set()  # Allocated, and not yet written by an operator.
        self._growing: set[int] = set()  # Results of breaks whose shapes change between calls.
        self.examined: set[int] = set()  # The arguments whose shapes the program depends on.
        self.outside: list[torch.Tensor] = []  # Those of `own` that the engine does not hold.
        self.questions: list[Question] = []
        self._has_updated_state = False
        for argument in arguments:
            if id(argument) in self._numbers:
                raise Refusal("it is given one tensor twice")
            self._add(argument)

    def examine(self, operand: object) -> None:
        """Code has used it, if only for its shape."""
        _, number = self._numbers.get(id(operand), (None, -1))
        if number in self._growing:
            raise Refusal("its own code works on the cache's keys and values")
        if 0 <= number < self._arguments:
            self.examined.add(number)

    def operator(self, operator: private.Operator, args: Any, kwargs: Any, result: Any) -> None:
        if fault := dispatch.why_not_repeatable(operator, args):
            raise Refusal(f"{private.operator_name(operator)} {fault}")
        outputs = result if isinstance(result, tuple | list) else (result,)
        if outputs and all(weight_behind(each) is not None for each in outputs):
            return  # Views of a guarded weight, which say themselves where they lie.
        operands: tuple[Any, Any] = mapped(self._operand, (tuple(args), kwargs))
        written = private.written_arguments(operator, args, kwargs)
        if any(t is not None and self._value(t).number not in self._writable for t in written):
            raise Refusal("it changes a tensor that it did not make")
        if dispatch.changes_only_geometry(operator):
            return
        base = args[0] if args and not written else None
        aliases = [_shares_storage(each, base) for each in outputs]
        if all(aliases) and all(_is_plain_view(each, base) for each in outputs):
            self._numbers.update({id(each): (each, operands[0][0].number) for each in outputs})
            return
        function = dispatch.entry_of(operator)
        if self._is_autocast:  # Its casts are steps already.
            function = functools.partial(dispatch.without_autocast, function)
        if written:
            if not all(any(each is t for t in written) for each in outputs):
                raise Refusal(f"{private.operator_name(operator)} both changes and makes tensors")
            self._steps.append(Step(Kind.WRITE, function, *operands, None))
            self._blank -= {self._value(each).number for each in outputs}
            return
        results = self._results(result, is_writable=not any(aliases))
        if any(aliases):
            self._aliased.add(operands[0][0].number)
        if "empty" in private.operator_name(operator).split("_") and result.numel() > 0:
            self._blank.add(results.number)
        if dispatch.can_be_captured(operator):
            self._steps.append(Step(Kind.OPERATOR, function, *operands, results))
        else:
            seen = self.keep((args, kwargs)), mapped(_copy, result)
            self._steps.append(Step(Kind.BREAK, function, *operands, results, seen))

    def kernels(self, function: Callable[..., Any], args: Any, result: Any) -> None:
        operands = mapped(self._operand, args)
        self._steps.append(Step(Kind.KERNELS, function, operands, {}, self._results(result)))

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        fixed: int | None = None,
    ) -> None:
        """A break. If `fixed` is given, only so many of its results keep their shapes."""
        operands: tuple[Any, Any] = mapped(self._passed, (args, kwargs))
        given = self.keep((args, kwargs))
        results = self._results(result)
        outputs = list(result) if isinstance(results, tuple) else [result]
        fitting = []
        for at, value in enumerate(results if isinstance(results, tuple) else [results]):
            if value is not None and fixed is not None and at >= fixed:
                self._growing.add(value.number)
                self._writable.remove(value.number)
                del self._layouts[value.number]
            elif value is not None:
                outputs[at] = _copy(outputs[at])
                fit = self._layouts[value.number][0].fit
                fitting.append(Step(Kind.BREAK, fit, (value,), {}, value))
        seen = given, tuple(outputs) if isinstance(results, tuple) else outputs[0]
        self._steps += [Step(Kind.BREAK, function, *operands, results, seen), *fitting]

    def question(self, cache: Any, method: str, args: Any, kwargs: Any, answer: Any) -> None:
        """A replay asks them all before it starts, and fetches a state again in its turn."""
        if self._has_updated_state:
            raise Refusal(f"it uses its cache's {method} after changing its state")
        if not all(isinstance(each, _PLAIN) for each in (*args, *kwargs.values())):
            raise Refusal(f"it gives its cache's {method} more than numbers")
        if type(answer) is torch.Tensor:
            self.call(ask, (cache, method, *args), kwargs, answer)
        elif not isinstance(answer, _PLAIN):
            raise Refusal(f"its cache's {method} gives a {type(answer).__name__}")
        number = self._numbers[id(cache)][1]
        self.questions.append(Question(number, method, args, kwargs, form_of(answer)))

    def change(self, cache: Any, method: str, args: Any, kwargs: Any, result: Any) -> None:
        self._has_updated_state |= method != COUNT
        self.call(change_state, (cache, method, *args), kwargs, None)
        self._numbers.pop(id(result), None)  # Another cache might return other values.

    def keep(self, tree: Any) -> list[torch.Tensor]:
        """Its tensors as they are now."""
        tensors = [t for t in private.tree_leaves(tree) if isinstance(t, torch.Tensor)]
        values = map(self._value, tensors)
        return [
            _copy(t) if v.number in self._writable else self._as_replayed(t, v)
            for t, v in zip(tensors, values, strict=True)
        ]

    def finish(self, result: Any) -> Program:
        # Checking a replay might not show it, since new memory often holds the last call's values.
        if self._blank:
            raise Refusal("it fills a tensor without an operator")
        returned = mapped(self._passed, result)
        leaves = private.tree_leaves(returned)
        if any(isinstance(each, Value) and each.number in self._constants for each in leaves):
            raise Refusal("it returns one of its own tensors")
        unexamined = set(range(self._arguments)) - self.examined
        layouts = {n: layout for n, layout in self._layouts.items() if n not in unexamined}
        return Program(
            self._arguments, self._steps, returned, self._constants, layouts, self._aliased
        )

    def _as_replayed(self, tensor: torch.Tensor, value: Value) -> torch.Tensor:
        if (constant := self._constants.get(value.number)) is None:
            return tensor
        return value.view.view(constant) if value.view else constant

    def _add(self, thing: Any, like: torch.Tensor | None = None) -> Value:
        number, like = len(self._offsets), thing if like is None else like
        self._numbers[id(thing)] = thing, number
        is_tensor = isinstance(like, torch.Tensor)
        self._offsets.append(int(like.storage_offset()) if is_tensor else 0)
        if is_tensor:
            self._layouts[number] = Geometry.of(like), like.dtype
        return Value(number)

    def _results(self, result: Any, is_writable: bool = True) -> Any:
        if isinstance(result, tuple | list):
            return tuple(self._results(each, is_writable) for each in result)
        if result is None:
            return None
        if type(result) is not torch.Tensor or result.layout != torch.strided:
            raise Refusal(f"it makes a {type(result).__name__}")
        if result.device != self.device:
            raise Refusal("it uses more than one device")
        if id(result) in self._numbers:
            raise Refusal("its cache or its attention gives back what it was given")
        value = self._add(result)
        if is_writable:
            self._writable.add(value.number)
        return value

    def _operand(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            value = self._value(thing)
            self.examine(thing)
            if thing.device != self.device:
                raise Refusal("it uses more than one device")
            return value
        if not isinstance(thing, _PLAIN_OPERANDS):
            raise Refusal(f"it gives an operator a {type(thing).__name__}")
        return thing

    def _passed(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor):
            return self._value(thing)
        if id(thing) in self._numbers:
            return Value(self._numbers[id(thing)][1])
        if isinstance(thing, nn.Module):
            return weakref.ref(thing)
        if not isinstance(thing, (*_PLAIN, weakref.ref)):
            raise Refusal(f"it passes on a {type(thing).__name__}")
        return thing

    def _value(self, tensor: torch.Tensor) -> Value:
        tracker = find_tracker(tensor) if id(tensor) in self._own else None
        if tracker is not None and not tracker.is_shared:
            if tracker.visits and dispatch.address(tensor) != self._addresses.get(tracker.weight):
                raise Refusal(STREAMS)
            return self._weight(tracker.weight)
        if (weight := weight_behind(tensor)) is not None:
            if tensor.dtype != weight.like.dtype:
                raise Refusal("it reads a weight as another dtype")
            number = self._weight(weight).number
        elif id(tensor) in self._numbers:
            number = self._numbers[id(tensor)][1]
        elif id(tensor) in self._own and _is_ordinary(tensor, self.device):
            number = self._add(tensor).number
            self._constants[number] = _borrowed(dispatch.address(tensor), tensor, self.device)
            self.outside.append(tensor)
        elif _is_ordinary(tensor, self.device) and is_engines_memory(tensor):
            raise Refusal(STREAMS)  # An operator has fetched it for itself.
        else:
            raise Refusal("it uses a tensor that is neither its own nor an argument")
        if number in self._growing:
            return Value(number)
        geometry = Geometry.of(tensor, int(tensor.storage_offset()) - self._offsets[number])
        return Value(number, None if geometry == self._layouts[number][0] else geometry)

    def _weight(self, weight: Weight) -> Value:
        if id(weight) not in self._numbers:
            if weight not in self._addresses or weight.tiling.is_tiled:
                raise Refusal(STREAMS)
            address, value = self._addresses[weight], self._add(weight, weight.like)
            if not isinstance(weight, EncodedWeight):
                self._constants[value.number] = _borrowed(address, weight.like, self.device)
            elif weight.like.nbytes <= _MOST_DECODED_BYTES:
                decode = functools.partial(weight.decoded_from, address)
                self._steps.append(Step(Kind.KERNELS, decode, (), {}, value))
            else:
                raise Refusal(f"it uses the decoded values of {weight.name}")
        return Value(self._numbers[id(weight)][1])


def _copy(thing: Any) -> Any:
    return None if thing is None else thing.clone()


def _is_ordinary(tensor: torch.Tensor, device: torch.device) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) or find_tracker(tensor) is not None
    is_strided = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and is_strided and tensor.device == device and tensor.numel() > 0


def _borrowed(address: int, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """It keeps no memory alive, so a program that is out of date holds none."""
    last = sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    gpu = device.index if device.type == "cuda" else None
    layout = Layout(DType.BYTE, [(last + 1) * like.itemsize], [1], gpu)
    memory = torch.from_dlpack(Memory.unowned(address).dlpack(layout))
    return memory.view(like.dtype).as_strided(like.shape, like.stride())


def _shares_storage(output: Any, base: Any) -> bool:
    return (
        isinstance(output, torch.Tensor)
        and isinstance(base, torch.Tensor)
        and weight_behind(base) is None  # It has no memory, and its views are guarded too.
        and dispatch.share_storage(output, base)
    )


def _is_plain_view(output: torch.Tensor, base: Any) -> bool:
    return all(
        (t.dtype, t.is_conj(), t.is_neg()) == (base.dtype, False, False) for t in (output, base)
    )
