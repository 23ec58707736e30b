"""Noticing the modules that are put around others."""

import functools
from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


@functools.cache
def watch_wrappers(notice: Callable[[nn.Module, nn.Module], None]) -> None:
    """From now on calls `notice(parent, child)`, once, whenever any module is given a child."""
    register_module_module_registration_hook(
        lambda parent, _, child: None if child is None else notice(parent, child)
    )
