"""Noticing that some watched module may have other parameters than it had."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from . import private


class _Changes:
    """Not a global number, because `note` is still called after Python has cleared those."""

    count = 0

    def note(self, *_: Any) -> None:
        self.count += 1


_changes = _Changes()
note = _changes.note
_Listener = Callable[[Any], None]
_Members = dict[str, weakref.ref[Any]]
_watched = weakref.WeakKeyDictionary[nn.Module, tuple[weakref.WeakMethod[_Listener], _Members]]()
# Since the last count, each with the name and the `id` of what it was given last.
_touched = weakref.WeakKeyDictionary[nn.Module, tuple[str, int]]()
_settling = threading.RLock()


def count() -> int:
    """It changes once a watched module has been given a parameter or a child.

    One that is as it was again does not count, since PEFT parametrizes routers in each pass.
    """
    with _settling:
        for module, (name, given) in list(_touched.items()) if _touched else ():
            # The hook runs before the assignment, which another thread may be about to make.
            if id(private.own_members(module).get(name)) != given or _has_changed(module):
                note()
            _touched.pop(module, None)
    return _changes.count


def watch(model: nn.Module, expect: _Listener) -> None:
    """Only its own modules: a pass makes others, as in `self.layers[:n]`.

    The method `expect` is told of each parameter or child before one of them is given it.
    """
    _register()
    count()  # Another watcher of these modules may not know of a change yet.
    listener = weakref.WeakMethod(expect)
    for module in model.modules():
        _watched[module] = listener, {n: weakref.ref(each) for n, each in _members(module).items()}


def _members(module: nn.Module) -> dict[str, Any]:
    return {n: each for n, each in private.own_members(module).items() if each is not None}


def _has_changed(module: nn.Module) -> bool:
    now, (_, then) = _members(module), _watched[module]
    return now.keys() != then.keys() or any(then[name]() is not now[name] for name in now)


def _note_if_watched(module: nn.Module, name: str, addition: Any) -> None:
    if isinstance(module, Hashable) and (watched := _watched.get(module)) is not None:
        if (expect := watched[0]()) is not None:
            expect(addition)
        with _settling:
            _touched[module] = name, id(addition)


@functools.cache
def _register() -> None:
    register_module_parameter_registration_hook(_note_if_watched)
    register_module_module_registration_hook(_note_if_watched)
