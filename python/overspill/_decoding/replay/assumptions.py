"""What a layer's Python code could have looked at, as patterns that are quick to check.

They hold no container and, where that is possible, no object: they must not keep a model alive.
"""

import contextlib
import functools
import logging
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import Cache

from ..._native import Match, Pattern, are_bodies_unchanged
from ..._torch import private
from .program import Refusal

_Description = tuple[Match, Any, Any, Any]
_PLAIN = type(None), bool, int, float, str
_IMMUTABLE_TYPE = 1 << 8
# The rest of PyTorch's Python code is plumbing, some of which keeps counts in its globals.
_PATCHABLE = "transformers", "peft", "torch.nn", "torch._tensor", "torch.functional"


def arguments_pattern(arguments: Any) -> Pattern:
    """It collects the tensors and caches. All else must stay as it is."""

    def describe(thing: Any) -> _Description:
        if type(thing) is torch.Tensor or isinstance(thing, Cache):
            return Match.ANY, type(thing), (), ()
        if type(thing) in (tuple, list):
            return Match.SEQUENCE, type(thing), (), list(map(describe, thing))
        if type(thing) is dict:
            return Match.ITEMS, None, list(thing), list(map(describe, thing.values()))
        if type(thing) not in _PLAIN:
            raise Refusal(f"it is given a {type(thing).__name__}")
        return Match.SAME, thing, (), ()

    return Pattern(describe(arguments))


class _Walk:
    """Describes objects through their attributes, each once."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.classes: dict[type, None] = {}
        self.callables: list[Any] = []
        self._seen: set[int] = set()

    def describe(self, thing: Any) -> _Description:
        if type(thing) in _PLAIN:
            return Match.SAME, thing, (), ()
        if isinstance(thing, tuple | list):
            return Match.SEQUENCE, type(thing), (), list(map(self.describe, thing))
        if isinstance(thing, dict):
            return Match.ITEMS, None, list(thing), list(map(self.describe, thing.values()))
        if type(thing) is set:
            return Match.EQUAL, set(thing), (), ()
        try:
            reference = weakref.ref(thing)
        except TypeError:
            return Match.SAME, thing, (), ()
        if isinstance(thing, type):
            self.add_class(thing)
        elif isinstance(thing, FunctionType | functools.partial):
            self.callables.append(thing)
        if id(thing) in self._seen or not _has_state(thing):
            return Match.WEAK, reference, (), ()
        self._seen.add(id(thing))
        self.add_class(type(thing))
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing)
        parts = (Match.SAME, type(thing), (), ()), self.describe(vars(thing))
        return Match.ATTRIBUTES, reference, (), parts

    def add_class(self, kind: type) -> None:
        self.classes.update({each: None for each in kind.__mro__ if _can_change(each)})


def _can_change(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def _has_state(thing: Any) -> bool:
    """That a replay depends on. The state of our own wrappers is checked in other ways."""
    if isinstance(thing, nn.Module | torch.Tensor):
        return True
    return (
        not isinstance(thing, type | ModuleType | FunctionType | logging.Logger)
        and type(thing).__dictoffset__ != 0
        and not type(thing).__module__.startswith("overspill.")
    )


class Partials:
    """What a partial has been given is not among its attributes."""

    def __init__(self, walk: _Walk) -> None:
        # Describing one may find more, and lengthen the list.
        self._patterns = [
            (weakref.ref(each), Pattern(walk.describe((each.args, each.keywords))))
            for each in walk.callables
            if isinstance(each, functools.partial)
        ]

    def hold(self) -> bool:
        """Only after the pattern of their owner has matched, so that they are alive."""
        for reference, pattern in self._patterns:
            partial: Any = reference()
            if pattern.match((partial.args, partial.keywords)) is None:
                return False
        return True


class LayerState:
    """The attributes, hooks and parameters of a layer and of all that is in it."""

    def __init__(self, layer: nn.Module) -> None:
        walk = _Walk()
        try:
            self.pattern = Pattern(walk.describe(layer))
            self.partials = Partials(walk)
        except RecursionError:
            raise Refusal("its attributes refer to themselves") from None
        self.tensors, self.classes = walk.tensors, walk.classes


class CodeState:
    """Some classes, and the globals that some functions name."""

    def __init__(self, code: dict[CodeType, dict[str, Any]], classes: Iterable[type]) -> None:
        self._named: dict[int, tuple[dict[str, Any], set[str]]] = {}
        for each, names in code.items():
            if str(names.get("__name__")).startswith(_PATCHABLE):
                self._name(names, set(each.co_names), set())
        for owner, name in (*private.EXPERT_PRODUCTS, (functional, "scaled_dot_product_attention")):
            self._name(vars(owner), {name}, set())
        walk = _Walk()
        for kind in (*classes, torch.Tensor):
            walk.add_class(kind)
        owners: list[Any] = []
        parts: list[_Description] = []
        for names, keys in self._named.values():
            owners.append(names)
            parts.append((Match.SOME_ITEMS, None, keys, [walk.describe(names[k]) for k in keys]))
        for kind in list(walk.classes):
            owners.append(kind)
            walk.callables += vars(kind).values()
            members = [_member(walk, *each) for each in vars(kind).items()]
            parts.append((Match.ITEMS, None, list(vars(kind)), members))
        self._owners = tuple(owners)
        self._partials = Partials(walk)
        # Reloading a module in a notebook changes these, and keeps the function.
        self._bodies: list[tuple[Any, ...]] = [
            (each, each.__code__, each.__defaults__, each.__kwdefaults__)
            for each in _functions_in(walk.callables)
            if each.__code__ in code
        ]
        self._pattern = Pattern((Match.SEQUENCE, tuple, (), parts))

    def holds(self) -> bool:
        is_same = self._pattern.still_matches(self._owners) and are_bodies_unchanged(self._bodies)
        return is_same and self._partials.hold()

    def _name(self, names: dict[str, Any], wanted: set[str], visited: set[int]) -> None:
        visited.add(id(names))
        present = wanted & names.keys()
        self._named.setdefault(id(names), (names, set()))[1].update(present)
        for module in (names[key] for key in present):
            is_library = isinstance(module, ModuleType) and module.__name__.startswith(
                ("torch", "transformers", "peft")
            )
            if is_library and id(vars(module)) not in visited:
                self._name(vars(module), wanted, visited)


def _functions_in(things: list[Any]) -> set[FunctionType]:
    """With those that they wrap."""
    found: set[FunctionType] = set()
    while things:
        thing = things.pop()
        if type(thing) in (staticmethod, classmethod):
            things.append(thing.__func__)
        elif type(thing) is property:
            things.append(thing.fget)
        elif type(thing) is FunctionType and thing not in found:
            found.add(thing)
            for cell in thing.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is empty.
                    things.append(cell.cell_contents)
    return found


def _member(walk: _Walk, name: str, value: Any) -> _Description:
    """A class may keep a registry, such as that of attention functions."""
    is_registry = type(value) is dict and not name.startswith("__")
    return walk.describe(value) if is_registry else (Match.SAME, value, (), ())


# Layers of one kind run the same code, so they share one of these, which stays in the CPU's cache.
_shared: weakref.WeakValueDictionary[object, CodeState] = weakref.WeakValueDictionary()


def code_state(code: dict[CodeType, dict[str, Any]], classes: Iterable[type]) -> CodeState:
    key = frozenset((each, id(names)) for each, names in code.items()), frozenset(classes)
    if (state := _shared.get(key)) is None or not state.holds():
        state = _shared[key] = CodeState(code, key[1])
    return state
