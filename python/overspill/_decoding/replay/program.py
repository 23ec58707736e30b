"""What one call of a layer did, as steps with no branches."""

import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch


class Refusal(Exception):
    """Why a layer is not replayed. The text follows "because", and is for the report."""


def reason_for(error: Exception) -> str:
    """Whatever goes wrong with a recording, the layer's own code still works."""
    if isinstance(error, Refusal):
        return str(error)
    cause = str(error).partition("\n")[0]
    return f"recording it failed ({type(error).__name__}: {cause})"


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # In elements, from the start of the tensor that is viewed.

    @classmethod
    def of(cls, tensor: torch.Tensor, offset: int = 0) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), offset)

    def view(self, base: torch.Tensor) -> torch.Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)

    def fit(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same values with these strides."""
        if tensor.stride() == self.strides and tensor.shape == self.shape:
            return tensor
        return tensor.new_empty_strided(self.shape, self.strides).copy_(tensor.view(self.shape))


@dataclasses.dataclass(frozen=True)
class Value:
    """An argument, a constant or a step's result, by its number, or else a view of one."""

    number: int
    view: Geometry | None = None


class Kind(enum.Enum):
    OPERATOR = enum.auto()  # PyTorch's, or a fused kernel. It does nothing but give its results.
    WRITE = enum.auto()  # An operator that changes one of its arguments.
    KERNELS = enum.auto()  # The engine's work, which a CUDA graph can hold.
    BREAK = enum.auto()  # Python code that must be called each time.


@dataclasses.dataclass(frozen=True)
class Step:
    kind: Kind
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # A value, None, or a tuple of those.
    # For a break: the tensors that it was given and what it returned, until replay is checked.
    seen: tuple[list[torch.Tensor], Any] | None = None

    def reads(self) -> Iterator[Value]:
        return values_in((self.args, self.kwargs))

    def with_operands(self, change: Callable[[Any], Any]) -> "Step":
        args, kwargs = mapped(change, (self.args, self.kwargs))
        return dataclasses.replace(self, args=args, kwargs=kwargs)


@dataclasses.dataclass(frozen=True)
class Program:
    arguments: int  # How many. They have the first numbers.
    steps: list[Step]
    result: Any
    constants: dict[int, torch.Tensor]
    # Of each tensor whose shape is fixed. The others, such as a mask, only pass through breaks.
    layouts: dict[int, tuple[Geometry, torch.dtype]]
    aliased: set[int]  # Those whose memory a value with another number shares.

    def geometry(self, value: Value) -> Geometry:
        return value.view or self.layouts[value.number][0]

    def dtype(self, value: Value) -> torch.dtype:
        return self.layouts[value.number][1]


def values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from values_in(each)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same tuples, lists and dicts, with `function` applied to all else."""
    if type(tree) is dict:
        return {key: mapped(function, each) for key, each in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(mapped(function, each) for each in tree)
    return function(tree)


def as_function(
    parameters: Sequence[int],
    steps: Sequence[Step],
    result: Any,
    constants: dict[int, torch.Tensor],
) -> Callable[..., Any]:
    """Python's own bytecode is the fastest way through the steps."""
    names: dict[str, Any] = {"kept": constants}  # A step may have only the address of one.

    def named(constant: Any) -> str:
        names[name := f"c{len(names)}"] = constant
        return name

    def text(tree: Any) -> str:
        if isinstance(tree, Value):
            base, view = constants.get(tree.number), tree.view
            if base is not None:
                return named(view.view(base) if view else base)
            if view is None:
                return _name(tree.number)
            name = _name(tree.number)
            offset = f", {name}.storage_offset() + {view.offset}" if view.offset else ""
            return f"{name}.as_strided({view.shape}, {view.strides}{offset})"
        if type(tree) is dict:
            return "{" + "".join(f"{named(k)}: {text(v)}, " for k, v in tree.items()) + "}"
        if type(tree) in (tuple, list):
            items = "".join(f"{text(each)}, " for each in tree)
            return f"({items})" if type(tree) is tuple else f"[{items}]"
        return named(tree) + "()" * isinstance(tree, weakref.ref)

    def targets(results: Any) -> str:
        if isinstance(results, tuple):
            return "(" + "".join(f"{targets(each)}, " for each in results) + ")"
        return "_" if results is None else _name(results.number)

    lines = [f"def replay({', '.join(map(_name, parameters))}):"]
    for step in steps:
        operands = [*map(text, step.args), *([f"**{text(step.kwargs)}"] if step.kwargs else ())]
        lines.append(f" {targets(step.results)} = {named(step.function)}({', '.join(operands)})")
    lines.append(f" return {text(result)}")
    exec(compile("\n".join(lines), "<replayed layer>", "exec"), names)
    # Left there, it would be in a cycle with its own globals.
    function: Callable[..., Any] = names.pop("replay")
    return function


def _name(number: int) -> str:
    return f"v{number}".replace("-", "_")
