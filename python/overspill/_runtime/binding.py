"""Taking a parameter's memory away, and lending it the engine's while its block runs."""

from __future__ import annotations

import torch
from torch import nn

from .._native import Access, Memory
from .._tensors.weight import Weight
from .._torch import interop, private
from .parameter import GuardedParameter, OffloadedParameter, rebinding
from .runtime import Lease, Runtime
from .tracker import Tracker, find_tracker, tracker_of


def _capture_gradient(parameter: torch.Tensor) -> None:
    tracker, gradient = find_tracker(parameter), parameter.grad
    if tracker is None or gradient is None or not tracker.takes(gradient):
        return
    parameter.grad = tracker.take_gradient(gradient)
    tracker.gradient_was_assigned = False


def adopt(
    parameter: nn.Parameter, runtime: Runtime, weight: Weight, kind: type[Tracker] = Tracker
) -> None:
    """Makes `parameter` stand for `weight`, and drops the memory that it had."""
    gradient, parameter.grad = parameter.grad, None
    tracker = kind(runtime, weight, parameter)
    private.set_data(parameter, tracker.placeholder)
    # The hook is there for a frozen parameter too, in case it is unfrozen.
    requires_grad = parameter.requires_grad
    parameter.requires_grad_(True).register_post_accumulate_grad_hook(_capture_gradient)
    parameter.requires_grad_(requires_grad)
    vars(parameter)["_overspill"] = tracker
    parameter.__class__ = GuardedParameter
    if gradient is not None:
        parameter.grad = gradient.to(weight.device)


def bind(parameter: nn.Parameter, lease: Lease, visit: object) -> int:
    """Puts leased memory under the parameter until `visit` unbinds it, and returns its address."""
    tracker = tracker_of(parameter)
    # An inference tensor would not count writes.
    with private.inference_mode(False):
        values = (
            interop.as_tensor(lease, tracker.weight.layout) if isinstance(lease, Memory) else lease
        )
    with rebinding:
        tracker.visits.add(visit)
        tracker.weight.make_casts(lambda: values)
        if _is_guarded(parameter):
            private.set_data(parameter, values)
            parameter.__class__ = OffloadedParameter
    return values.data_ptr()


def _is_guarded(parameter: nn.Parameter) -> bool:
    return type(parameter) is GuardedParameter


def unbind(parameter: nn.Parameter, lease: Lease, visit: object) -> None:
    """Does what is left to do, after a `bind` or an `unbind` that was cut short."""
    tracker = tracker_of(parameter)
    with rebinding:
        if tracker.visits == {visit}:
            parameter.__class__ = GuardedParameter
            private.set_data(parameter, tracker.placeholder)
            tracker.notice_writes(parameter)
            tracker.weight.drop_casts()
            gave_data = bool(tracker.data_aliases)
            tracker.data_aliases.clear()
            if isinstance(lease, Memory) and lease.shared():
                # Writes through an escaped `data` would leave no trace, so they are assumed.
                also = tracker.weight.lease(Access.MAY_WRITE) if gave_data else None
                tracker.runtime.watch(tracker.notice_late_writes, lease, also)
        tracker.visits.discard(visit)
