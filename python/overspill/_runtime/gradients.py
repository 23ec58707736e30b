"""Handing a parameter's gradient to the engine, once nothing else refers to its memory."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable

import torch

from .._native import BudgetError
from .._tensors.holder import RECENT
from .._torch import private
from .._torch.aliases import has_other_users
from .tracker import Tracker, find_tracker, tracker_of


def capture_gradient(parameter: torch.Tensor) -> None:
    """After a backward pass has added to it."""
    if (tracker := find_tracker(parameter)) is None:
        return
    if id(parameter) in tracker.runtime.assigned and tracker.runtime.can_share:
        _take_if_let_go(parameter, tracker)
    elif (gradient := private.get_grad(parameter)) is not None and tracker.takes(gradient):
        private.set_grad(parameter, tracker.take_gradient(gradient))


def assign_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """`parameter.grad = gradient`."""
    private.set_grad(parameter, gradient)
    assigned = tracker_of(parameter).runtime.assigned
    assigned.pop(id(parameter), None)
    if type(gradient) is torch.Tensor:
        # Or a loop over the parameters would hold all of their gradients.
        recent = itertools.islice(reversed(assigned.values()), RECENT)
        take_assigned_gradients([reference() for reference in recent])
        assigned[id(parameter)] = weakref.ref(parameter)


def take_assigned_gradients(parameters: Iterable[torch.Tensor | None]) -> None:
    for parameter in parameters:
        tracker = None if parameter is None else find_tracker(parameter)
        if parameter is None or tracker is None or not tracker.runtime.can_share:
            continue
        if id(parameter) in tracker.runtime.assigned:
            with private.inference_mode(False):
                _take_if_let_go(parameter, tracker)


def _take_if_let_go(parameter: torch.Tensor, tracker: Tracker) -> None:
    gradient = private.get_grad(parameter)
    if gradient is None or not tracker.takes(gradient):
        return
    # Only its death shows that the script no longer has the tensor itself.
    alias, original = gradient.detach(), weakref.ref(gradient)
    del gradient
    private.set_grad(parameter, alias)
    if (kept := original()) is not None:
        private.set_grad(parameter, kept)
    elif not has_other_users(alias):
        # A budget for inference may have no room, and must not fail over a stale gradient.
        with contextlib.suppress(BudgetError):
            private.set_grad(parameter, tracker.take_gradient(alias))
        tracker.runtime.assigned.pop(id(parameter), None)
