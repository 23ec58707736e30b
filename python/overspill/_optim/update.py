"""One update of AdamW's."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.optim.adamw import adamw as pytorch_adamw

from .. import _native
from .._native import Error
from .._pool import Handle
from .._runtime.lost_time import warn_of_lost_time
from .._runtime.parameter import SharedParameter, hand_to_engine
from .._runtime.tracker import find_tracker
from .._tensors.holder import MOST_SHARED_BYTES, mirrored
from .._tensors.optimizer_state import check_saved_state, step_count
from .._tensors.stored import StoredTensor
from .._torch import interop, private
from .homes import Homes
from .settings import hyperparameters, parameters_of


class Work(NamedTuple):
    group: dict[str, Any]
    gradient: torch.Tensor


class Update:
    def __init__(
        self, optimizer: torch.optim.Optimizer, homes: Homes, work: dict[torch.Tensor, Work]
    ) -> None:
        self._optimizer = optimizer
        self._homes = homes
        self._work = work
        self._started: dict[torch.Tensor, dict[str, torch.Tensor]] = {}

    def run(self) -> None:
        by_handle = defaultdict(list)
        for parameter, each in self._work.items():
            if parameter not in self._homes:
                self._step_in_pytorch(parameter, *each)
            else:
                # These may be aliases of each other, and so are updated one after another.
                apart = id(parameter) if _is_updated_by_copy(parameter) else None
                by_handle[self._homes[parameter].tiling.handle, apart].append(parameter)
        self._take_state([p for parameters in by_handle.values() for p in parameters])
        for (handle, _), parameters in by_handle.items():
            self._step_engine(handle, parameters)
        for pool in {handle.pool for handle, _ in by_handle}:
            warn_of_lost_time(pool)

    def _take_state(self, parameters: list[torch.Tensor]) -> None:
        """It may have been replaced or swapped, or have made way for another optimizer's."""
        states = {p: state for p in parameters if (state := self._optimizer.state.get(p))}
        away = [p for p, state in states.items() if not self._homes[p].holds(state)]
        for parameter in away:
            check_saved_state(states[parameter], parameter, "a parameter")
            if isinstance(parameter, SharedParameter):
                hand_to_engine(parameter)
            self._homes[parameter].take(states[parameter])
        if away and not all(self._homes[p].holds(state) for p, state in states.items()):
            raise Error("two parameters have one tensor as optimizer state. Give each a clone.")
        for parameter, state in states.items():
            self._homes[parameter].pull(state)
        _warn_of_mirrors(states.values())

    def _step_engine(self, handle: Handle, parameters: list[torch.Tensor]) -> None:
        steps, counts = [], []
        positions = self._positions()
        gradients: list[torch.Tensor] = []  # Kept until the engine has them.
        results: dict[torch.Tensor, torch.Tensor] = {}  # Of those that are updated by copy.
        for parameter in parameters:
            home = self._homes[parameter]
            tiling = home.tiling
            state = self._optimizer.state[parameter]
            if not state:
                self._started[parameter] = home.start()
            counts.append(int(state.get("step", 0)) + 1)
            group, gradient = self._work[parameter]
            position = positions.get(parameter, 0)
            settings = hyperparameters(group, counts[-1], bool(state))
            if (tracker := find_tracker(parameter)) is not None:
                tracker.runtime.begin_use()
                tracker.weight.pull()
                tracker.weight.keep_casts()
                if tracker.is_shared:
                    hand_to_engine(parameter)
                    results[parameter] = tracker.stored
                gradients.append(tracker.take_gradient(gradient))
                steps += [
                    _native.ParameterStep(tile.id, settings, position + tiling.start_of(tile))
                    for tile in tiling.tiles
                ]
                continue
            gradients.append(interop.conform(gradient, tiling.like, tiling.device))
            if isinstance(parameter, StoredTensor):
                results[parameter] = parameter.clone()
            values = results.get(parameter, parameter)
            addresses = interop.address_of(values), interop.address_of(gradients[-1])
            edited = home.was_edited(parameter)
            steps.append(
                _native.ParameterStep(tiling.first, settings, position, *addresses, edited)
            )

        taken: list[None] = []
        try:
            # Ctrl-C is raised as the engine returns, and this records the step even then.
            taken.extend(map(handle.step, [steps], [tiling.stream]))
            self._note_steps(parameters, counts, results)
        except BaseException:
            if taken:
                self._note_steps(parameters, counts, results)
            raise

    def _positions(self) -> dict[torch.Tensor, int]:
        """Where each parameter starts among them all, which seeds the rounding of moments."""
        parameters = (
            [] if self._homes.moments_dtype == torch.float32 else parameters_of(self._optimizer)
        )
        starts = itertools.accumulate((parameter.numel() for parameter in parameters), initial=0)
        return dict(zip(parameters, starts, strict=False))

    def _note_steps(
        self,
        parameters: list[torch.Tensor],
        counts: list[int],
        results: dict[torch.Tensor, torch.Tensor],
    ) -> None:
        """Doing it again, in whole or in part, changes nothing."""
        for parameter, values in results.items():
            parameter.copy_(values)
        for parameter, count in zip(parameters, counts, strict=True):
            home, state = self._homes[parameter], self._optimizer.state[parameter]
            state.update(self._started.get(parameter, ()))
            home.note_step(state, count)
            if (tracker := find_tracker(parameter)) is not None:
                tracker.count_change(parameter)
            else:
                home.tiling.note_change()
                torch.autograd.graph.increment_version(parameter)
                home.seen_version = private.version(parameter)

    def _step_in_pytorch(
        self, parameter: torch.Tensor, group: dict[str, Any], gradient: torch.Tensor
    ) -> None:
        """For what the engine cannot update, such as float64. The state stays beside it."""
        state = self._optimizer.state[parameter]
        if not state:
            zeros = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state.update(zeros, step=step_count(0))
        pytorch_adamw(
            [parameter],
            [gradient],
            [state["exp_avg"]],
            [state["exp_avg_sq"]],
            [],
            [state["step"]],
            foreach=False,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps", "maximize")},
        )


def _warn_of_mirrors(states: Iterable[dict[str, Any]]) -> None:
    if not mirrored:
        return
    holders = (each.holder for s in states for each in s.values() if isinstance(each, StoredTensor))
    size = sum(m.values.nbytes for holder in holders for m in holder.mirrors if m.is_in_use())
    if size > MOST_SHARED_BYTES:
        warnings.warn(
            f"{_native.format_bytes(size)} of optimizer state is copied at every step, because "
            "other tensors refer to it. Delete the state dict that was loaded.",
            stacklevel=1,
        )


def _is_updated_by_copy(parameter: torch.Tensor) -> bool:
    """It has memory that is not the engine's, or it was made from an offloaded one's `data`."""
    return isinstance(parameter, SharedParameter | StoredTensor)
