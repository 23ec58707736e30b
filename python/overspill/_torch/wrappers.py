"""Noticing the modules that are put around others."""

import functools
from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

_notices: list[Callable[[nn.Module, nn.Module], None]] = []


@functools.cache
def watch_wrappers(notice: Callable[[nn.Module, nn.Module], None]) -> None:
    """From now on calls `notice(parent, child)` whenever a module is given a child."""
    if not _notices:
        register_module_module_registration_hook(_tell_all)
    _notices.append(notice)


def _tell_all(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    # A list wraps nothing, and `self.layers[:n]` makes one for every token.
    if child is not None and type(parent) is not nn.ModuleList:
        for notice in _notices:
            notice(parent, child)
