"""Where a sharded model's new parameters wait, within the budgets, until the ranks can meet.

One rank may add parameters while another does something else, so that cannot start a collective.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._files.origin import Origin
from .._pool import Handle, OpenPool
from .._runtime import structure
from .._runtime.roster import Roster
from .._runtime.runtime import Runtime
from .._runtime.tracker import find_tracker, tracker_of
from .._torch import interop
from .._torch.aliases import sole_owners


class _Lobby(Runtime):
    """Some whole parameters of one rank's. They have no blocks, so each use fetches them."""


def admit(
    module: nn.Module, parameters: dict[str, nn.Parameter], pool: OpenPool, expect: Any
) -> None:
    """Offloads those that nothing else refers to. `expect` hears of any that is converted."""
    alone = sole_owners(p for p in parameters.values() if p.grad is None)
    origins = {name: Origin.of(p) for name, p in parameters.items() if p in alone}
    if not origins:
        return
    cut, options = structure.Cut(module, origins, pool.room), interop.model_options()
    options.handed_over_from = pool.room.tier
    runtime = _Lobby(Handle(pool, cut.specs, options), pool.device)
    Roster(module, runtime).fill(origins, cut.tiles)
    runtime.expect_in_roster = expect
    for parameter in alone:
        tracker_of(parameter).joined_early = True


def is_waiting(parameter: torch.Tensor) -> bool:
    return (tracker := find_tracker(parameter)) is not None and type(tracker.runtime) is _Lobby


def origin_of(parameter: nn.Parameter) -> Origin:
    """Of any new parameter."""
    if not is_waiting(parameter):
        return Origin.of(parameter)
    values: Callable[[], torch.Tensor] = parameter.data.clone
    return Origin(tracker_of(parameter).weight.like, [], values)
