"""Where an optimizer's state lives."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .._native import Error
from .._runtime.parameter import SharedParameter, hand_to_engine
from .._runtime.runtime import Runtime
from .._runtime.tracker import Tracker, find_tracker
from .._tensors.optimizer_state import (
    StateHome,
    engine_can_update,
    host_homes,
)
from .._torch import interop
from .settings import parameters_of


class Homes(dict[torch.Tensor, StateHome]):
    """One optimizer's, by parameter."""

    def __init__(self, moments_dtype: torch.dtype) -> None:
        self.moments_dtype = moments_dtype

    def find(self, optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> None:
        """Gives a home for its state to each parameter that the engine can update."""
        starting = []
        for parameter in parameters:
            tracker, home = find_tracker(parameter), self.get(parameter)
            usable = home is not None and (
                home.still_fits(parameter)
                if tracker is None
                else home.tiling is tracker.weight.tiling
            )
            if home is None or not optimizer.state.get(parameter):
                if home is None or not usable or home.superseded:
                    self.pop(parameter, None)
                    starting.append(parameter)
            elif not usable:
                raise Error(
                    "a parameter was offloaded, or changed its shape, dtype or device, after its "
                    "first step. Make a new overspill.AdamW."
                )
        starting = list(dict.fromkeys(starting))
        make_room(starting, self.moments_dtype, takes_over=True)
        for parameter in starting:
            if (tracker := find_tracker(parameter)) is not None:
                if tracker.state_home is not None:
                    tracker.state_home.superseded = True
                self[parameter] = tracker.state_home = StateHome(tracker.weight.tiling)
        if wanted := {p for p in starting if p not in self and engine_can_update(p)}:
            # Others that will need a home later share the engine that is made now.
            homeless = (
                p for p in parameters_of(optimizer) if p not in self and not find_tracker(p)
            )
            self.update(
                host_homes(
                    [
                        p
                        for p in homeless
                        if p in wanted or (p.requires_grad and engine_can_update(p))
                    ],
                    self.moments_dtype,
                )
            )

    def take(
        self, parameter: torch.Tensor, state: dict[str, torch.Tensor], into: dict[str, Any]
    ) -> None:
        if isinstance(parameter, SharedParameter):  # Or its masters would seem to be outdated.
            hand_to_engine(parameter)
        self[parameter].write(state)
        into.update(self[parameter].tensors(), step=step_count(int(state["step"])))


def is_for_the_engine(parameter: torch.Tensor) -> bool:
    return find_tracker(parameter) is not None or engine_can_update(parameter)


def step_count(count: int) -> torch.Tensor:
    return torch.tensor(
        count, dtype=torch.float32 if count < 2**24 else torch.float64, device="cpu"
    )


def make_room(
    parameters: Sequence[torch.Tensor], moments_dtype: torch.dtype, takes_over: bool
) -> None:
    """Places the state of the offloaded ones, so that a job that cannot fit fails at once.

    Another optimizer's moments of another dtype would be lost, so unless this one `takes_over`
    their room is only checked.
    """
    by_runtime: dict[Runtime, list[Tracker]] = defaultdict(list)
    for tracker in filter(None, map(find_tracker, parameters)):
        by_runtime[tracker.runtime].append(tracker)
    dtype = interop.DTYPES[moments_dtype]
    for runtime, trackers in by_runtime.items():
        indices = [index for tracker in trackers for index in tracker.weight.tiling.indices]
        changing = [r for r in trackers if r.weight.tiling.moments_dtype != moments_dtype]
        runtime.begin_use()
        if not takes_over and any(tracker.state_home for tracker in changing):
            runtime.handle.check_training(indices, dtype)
            continue
        runtime.handle.prepare_training(indices, True, dtype)
        for tracker in changing:
            if tracker.state_home is not None:
                tracker.state_home.superseded = True
            tracker.weight.tiling.has_master_extra = False
            tracker.weight.tiling.moments_dtype = moments_dtype
