"""Autocast's cache, which keeps its first cast of each trainable fp32 weight until its block ends.

Offloaded weights stay out of it, since it would hold a copy of the whole model. That changes no
result, unless a weight changes while the cache would have had it. Casting it then raises.
"""

import threading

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
