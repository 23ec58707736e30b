"""Noticing that some watched module may have other parameters than it had."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)


class _Changes:
    """Not a global number, because `note` is still called after Python has cleared those."""

    count = 0

    def note(self, *_: Any) -> None:
        self.count += 1


_changes = _Changes()
note = _changes.note
_Listener = Callable[[Any], None]
_watched = weakref.WeakKeyDictionary[nn.Module, weakref.WeakMethod[_Listener]]()


def count() -> int:
    """It changes whenever a watched module is given a parameter or a child."""
    return _changes.count


def watch(model: nn.Module, expect: _Listener) -> None:
    """Only its own modules: a pass makes others, as in `self.layers[:n]`.

    The method `expect` is told of each parameter or child before one of them is given it.
    """
    _register()
    _watched.update(dict.fromkeys(model.modules(), weakref.WeakMethod(expect)))


def _note_if_watched(module: nn.Module, _: str, addition: Any) -> None:
    if isinstance(module, Hashable) and (listener := _watched.get(module)) is not None:
        if (expect := listener()) is not None:
            expect(addition)
        note()


@functools.cache
def _register() -> None:
    register_module_parameter_registration_hook(_note_if_watched)
    register_module_module_registration_hook(_note_if_watched)
