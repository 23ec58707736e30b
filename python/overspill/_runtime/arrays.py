"""Watching a weight once an array has been made of a view of its leased memory.

Such a view is an ordinary tensor, and PyTorch records no write to the array. A subclass or a mode
would slow every operation, so the two methods that make arrays are wrapped instead.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch import interop, private
from .._torch.enclosure import is_computing
from .parameter import LeasedParameter
from .runtime import Runtime
from .tracker import Tracker, tracker_of

_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def watch_arrays(runtime: Runtime) -> None:
    if runtime.device.type == "cpu":
        _runtimes.add(runtime)
        _wrap_methods()


@functools.cache
def _wrap_methods() -> None:
    for name in ("numpy", "__dlpack__"):
        setattr(torch.Tensor, name, _watching(getattr(torch.Tensor, name)))


def _watching(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watching(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and type(tensor) in (torch.Tensor, LeasedParameter):
            _watch_weight_under(tensor)
        return method(tensor, *args, **kwargs)

    return watching


def _watch_weight_under(view: torch.Tensor) -> None:
    runtimes = [each for each in list(_runtimes) if is_computing() or each.escaped]
    if not runtimes or (storage := private.host_storage(view)) is None:
        return
    if storage.resizable() and all(each.can_share for each in runtimes):  # It is PyTorch's own.
        return
    for tracker, lent in (loan for runtime in runtimes for loan in _loans_of(runtime)):
        if lent.data_ptr() == storage.data_ptr():
            with private.inference_mode(False):
                whole = lent.new_empty(0).set_(storage, 0, lent.shape, lent.stride())
            tracker.watch(whole)
            return


def _loans_of(runtime: Runtime) -> Iterator[tuple[Tracker, torch.Tensor]]:
    """The weights that are in a running block, or of which a view has outlived that."""
    for parameter in runtime.parameters():
        if type(parameter) is LeasedParameter:
            yield tracker_of(parameter), private.get_data(parameter)
    for reference, lease, _ in runtime.escaped:
        if (tracker := reference()) is not None:
            yield tracker, interop.as_tensor(lease, tracker.weight.layout)
