"""Noticing that some module, anywhere, may have other parameters than it had."""

import functools
from typing import Any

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


def count() -> int:
    """It changes whenever a module is given a parameter or a child, from the first call on."""
    _watch()
    return _changes.count


@functools.cache
def _watch() -> None:
    register_module_parameter_registration_hook(note)
    register_module_module_registration_hook(note)
