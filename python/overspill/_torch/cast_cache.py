"""Autocast's cache, which keeps its first cast of each trainable fp32 weight until its block ends.

Offloaded weights stay out of it, since it would hold a copy of the whole model. That changes no
result, unless a weight changes while the cache would have had it. Casting it then raises.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from . import private

# Stands for the cache until that is next cleared. It is zero, and the cache has it as one.
Marker = torch.Tensor


class _Latest(threading.local):
    marker: Marker | None = None


_latest = _Latest()


def in_use(device: torch.device) -> Marker | None:
    """None unless a cast on this device would be cached now."""
    if not (torch.is_autocast_enabled(device.type) and torch.is_autocast_cache_enabled()):
        return None
    if _latest.marker is None or not has(_latest.marker):
        with private.inference_mode(False), private.without_modes():
            marker = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
            values = marker.data
        has(marker)
        with private.without_modes():
            values.zero_()
        if not has(marker):  # Some versions of PyTorch cache nothing in inference mode.
            return None
        _latest.marker = marker
    return _latest.marker


def has(marker: Marker) -> bool:
    """Whether it is not zero, as autocast sees it. All devices share one cache."""
    with torch.no_grad(), torch.autocast("cpu", cache_enabled=True), private.without_modes():
        return bool(torch.ops.aten.mm.default(marker, marker))


def find(parameter: torch.Tensor) -> tuple[Marker, torch.Tensor] | None:
    """The cache and its cast of an ordinary parameter, if it has one. It adds none."""
    torch.autocast_increment_nesting()
    if not torch.autocast_decrement_nesting() or not (parameter.is_cpu or parameter.is_cuda):
        return None
    if parameter.dtype != torch.float32 or not parameter.requires_grad:
        return None
    with torch.autocast(parameter.device.type, cache_enabled=True):
        cache = in_use(parameter.device)
        stopping = _Stopping()  # type: ignore[no-untyped-call]
        try:
            with torch.no_grad(), private.without_modes(), stopping:
                torch.ops.aten.mm.default(parameter, parameter)
        except _Stopped as stopped:
            operator, operand = stopped.args
    is_cached = operator is torch.ops.aten.mm.default and operand is not parameter
    return (cache, operand) if cache is not None and is_cached else None


class _Stopped(Exception):
    """Has an operator and its first operand."""


class _Stopping(private.DispatchMode):
    """Stops at the first operator that autocast calls, which is a cast unless it has one."""

    def __torch_dispatch__(
        self, operator: private.Operator, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        raise _Stopped(operator, args[0])
