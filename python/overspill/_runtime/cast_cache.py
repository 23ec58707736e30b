"""Warning where plain PyTorch would compute with the old weights in autocast's cache.

Blocks turn that cache off, since it would hold a copy of the whole model.
"""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable

import torch

from .._torch import private


class _LastStep(threading.local):
    """The latest that was made inside an autocast block."""

    marker: torch.Tensor | None = None  # It is zero, and the cache has it as one.
    parameters: tuple[weakref.ref[torch.Tensor], ...] = ()


_last = _LastStep()


def note_step(parameters: Iterable[torch.Tensor]) -> None:
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    if not (kinds and torch.is_autocast_cache_enabled()):
        return
    cached = (p for p in parameters if p.dtype == torch.float32 and p.device.type in kinds)
    _last.parameters = tuple(map(weakref.ref, cached))
    _last.marker = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
    _cast(_last.marker)
    _last.marker.data.zero_()


def warn_of_stale_casts(is_own: Callable[[torch.Tensor], bool]) -> None:
    """At the start of a pass of the model that has the parameters for which `is_own` holds."""
    if (marker := _last.marker) is None:
        return
    if not (torch.is_autocast_cache_enabled() and _cast(marker)):
        _last.marker = None
    elif any((p := reference()) is not None and is_own(p) for reference in _last.parameters):
        _last.marker = None
        warnings.warn(
            "This pass follows an optimizer's step inside one autocast block. It uses the new "
            "weights, where plain PyTorch would use autocast's cached copies of the old ones. For "
            "the same results in both, end the block before the step, or pass cache_enabled=False.",
            stacklevel=1,
        )


def _cast(marker: torch.Tensor) -> bool:
    """Whether it is not zero, as autocast sees it. All devices share one cache."""
    with torch.no_grad(), torch.autocast("cpu"), private.without_modes():
        return bool(torch.ops.aten.mm.default(marker, marker))
