"""AdamW, with its state and its arithmetic in the engine."""

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.adamw import adamw as pytorch_adamw

from .. import _native
from .._native import Engine, Error
from .._runtime.lost_time import warn_of_lost_time
from .._runtime.parameter import SharedParameter, hand_to_engine
from .._runtime.runtime import Runtime
from .._runtime.tracker import Tracker, find_tracker
from .._sharding import order as ranks
from .._sharding.replicas import replicas_of
from .._sharding.weight import together_if_sharded
from .._tensors.optimizer_state import (
    EXTRA,
    StateHome,
    check_saved_state,
    engine_can_update,
    host_homes,
    likes_of_state,
)
from .._tensors.stored import StoredTensor
from .._torch import interop, private
from .finite import all_finite


class _Work(NamedTuple):
    group: dict[str, Any]
    gradient: torch.Tensor


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with fp32 master weights and moments kept within the model's budgets.

    `step` returns before the update has finished, and each weight's next use waits for its own.
    On parameters that were never offloaded, the state goes to the host and `step` waits.
    A step in which any gradient is not finite is skipped with a warning.
    `moments_dtype=torch.bfloat16` halves the moments, and rounds them stochastically.
    `foreach` and `fused` are accepted and have no effect.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        moments_dtype: torch.dtype = torch.float32,
    ) -> None:
        if moments_dtype not in (torch.float32, torch.bfloat16):
            raise Error(f"moments_dtype is {moments_dtype!r}. Use torch.float32 or torch.bfloat16.")
        self._moments_dtype = moments_dtype
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
        }
        super().__init__(params, defaults)
        for group in self.param_groups:
            _hyperparameters(group, 1, False)
        self._homes: dict[torch.Tensor, StateHome] = {}
        trainable = [p for p in parameters_of(self) if p.requires_grad]
        _make_room(trainable, moments_dtype, takes_over=False)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if (order := ranks.current()) is not None:
            replicas_of(order).enrol(self.param_groups[-1]["params"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = {
            parameter: _Work(group, gradient)
            for group in self.param_groups
            for parameter in group["params"]
            if (gradient := parameter.grad) is not None
        }
        listed = Counter(parameters_of(self))
        with together_if_sharded(listed, f"a step with {len(work)} gradients"):
            # As in PyTorch, a parameter is updated as many times as it is listed.
            for turn in range(max(listed.values(), default=0)):
                self._update({p: each for p, each in work.items() if listed[p] > turn})
        return loss

    def _update(self, work: dict[torch.Tensor, _Work]) -> None:
        if not all_finite([each.gradient for each in work.values()]):
            warnings.warn(
                "A gradient is not finite, so overspill.AdamW skipped this step and changed "
                "nothing. If it keeps happening, lower the learning rate or use a wider dtype.",
                RuntimeWarning,
                stacklevel=5,
            )
            return
        self._find_homes(list(work))
        by_handle = defaultdict(list)
        for parameter, each in work.items():
            if parameter not in self._homes:
                self._step_in_pytorch(parameter, *each)
            else:
                # These may be aliases of each other, and so are updated one after another.
                apart = id(parameter) if _is_updated_by_copy(parameter) else None
                by_handle[self._homes[parameter].current_tiling().handle, apart].append(parameter)
        for (handle, _), parameters in by_handle.items():
            self._step_engine(handle, parameters, work)
        for handle in {handle for handle, _ in by_handle}:
            warn_of_lost_time(handle)

    def _step_engine(
        self, handle: Engine, parameters: list[torch.Tensor], work: dict[torch.Tensor, _Work]
    ) -> None:
        steps, counts = [], []
        positions = self._positions()
        gradients: list[torch.Tensor] = []  # Kept until the engine has them.
        results: dict[torch.Tensor, torch.Tensor] = {}  # Of those that are updated by copy.
        for parameter in parameters:
            home = self._homes[parameter]
            tiling = home.tiling
            state = self.state[parameter]
            if state and not home.holds(state):
                check_saved_state(state, parameter, "a parameter")
                self._take_state(parameter, dict(state))
            counts.append(int(state.get("step", 0)) + 1)
            group, gradient = work[parameter]
            position = positions.get(parameter, 0)
            settings = _hyperparameters(group, counts[-1], bool(state))
            if (tracker := find_tracker(parameter)) is not None:
                tracker.runtime.begin_use()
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
        """Where each parameter starts among them all. That decides how bf16 moments are rounded."""
        parameters = [] if self._moments_dtype == torch.float32 else parameters_of(self)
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
            home, state = self._homes[parameter], self.state[parameter]
            state.update({} if "exp_avg" in state else home.tensors(), step=_step_count(count))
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
        state = self.state[parameter]
        if not state:
            zeros = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state.update(zeros, step=_step_count(0))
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

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what this class or `torch.optim.AdamW` saved. Load the model's weights first."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        ours, theirs = {}, {}
        for key, parameter in zip(keys, parameters_of(self), strict=False):
            if state := state_dict["state"].get(key):
                check_saved_state(state, parameter, f"parameter {key}")
                if _is_for_the_engine(parameter):
                    ours[parameter] = state
                else:
                    theirs[key] = state
        # The base class would cast our moments to the weights' dtype, on the weights' device.
        super().load_state_dict(state_dict | {"state": theirs})
        self._find_homes(list(ours))
        with together_if_sharded(ours, "the optimizer's load_state_dict"):
            for parameter, state in ours.items():
                self._take_state(parameter, state)

    def _take_state(self, parameter: torch.Tensor, state: dict[str, torch.Tensor]) -> None:
        if isinstance(parameter, SharedParameter):  # Or its masters would seem to be outdated.
            hand_to_engine(parameter)
        self._homes[parameter].write(state)
        self.state[parameter].update(
            self._homes[parameter].tensors(), step=_step_count(int(state["step"]))
        )

    def __getstate__(self) -> dict[str, Any]:
        raise Error("overspill.AdamW cannot be pickled or copied. Save its state_dict().")

    def _find_homes(self, parameters: Sequence[torch.Tensor]) -> None:
        """Gives a home for its state to each parameter that the engine can update."""
        starting = []
        for parameter in parameters:
            tracker, home = find_tracker(parameter), self._homes.get(parameter)
            usable = home is not None and (
                home.still_fits(parameter)
                if tracker is None
                else home.tiling is tracker.weight.tiling
            )
            if home is None or not self.state.get(parameter):
                if home is None or not usable or home.superseded:
                    self._homes.pop(parameter, None)
                    starting.append(parameter)
            elif not usable:
                raise Error(
                    "a parameter was offloaded, or changed its shape, dtype or device, after its "
                    "first step. Make a new overspill.AdamW."
                )
        starting = list(dict.fromkeys(starting))
        _make_room(starting, self._moments_dtype, takes_over=True)
        for parameter in starting:
            if (tracker := find_tracker(parameter)) is not None:
                if tracker.state_home is not None:
                    tracker.state_home.superseded = True
                self._homes[parameter] = tracker.state_home = StateHome(tracker.weight.tiling)
        if wanted := {p for p in starting if p not in self._homes and engine_can_update(p)}:
            # Others that will need a home later share the engine that is made now.
            homeless = (
                p for p in parameters_of(self) if p not in self._homes and not find_tracker(p)
            )
            self._homes |= host_homes(
                [p for p in homeless if p in wanted or (p.requires_grad and engine_can_update(p))],
                self._moments_dtype,
            )


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_to_save(optimizer: AdamW) -> dict[str, Any]:
    """Its `state_dict`, without the masters' extra bits where a weight's edit has outdated them."""
    saved = optimizer.state_dict()
    for position, parameter in enumerate(parameters_of(optimizer)):
        home, state = optimizer._homes.get(parameter), saved["state"].get(position)
        if state and home is not None and home.was_edited(parameter):
            saved["state"][position] = {key: value for key, value in state.items() if key != EXTRA}
    return saved


def engine_state_layout(optimizer: AdamW, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """Meta tensors like those of the parameter's state, if an engine would hold that."""
    if not _is_for_the_engine(parameter):
        return {}
    tracker = find_tracker(parameter)
    like = tracker.weight.like if tracker else torch.empty_like(parameter, device="meta")
    return likes_of_state(like, optimizer._moments_dtype)


def start_engine_state(
    optimizer: AdamW, coming: dict[torch.Tensor, tuple[int, Collection[str]]]
) -> None:
    """Sets step counts, and leaves the named state for the caller to fill. The rest is zeroed."""
    optimizer._find_homes(list(coming))
    for parameter, (count, keys) in coming.items():
        tensors = optimizer._homes[parameter].tensors()
        optimizer._take_state(
            parameter, {key: tensors[key] for key in keys} | {"step": _step_count(count)}
        )


def has_valid_settings(group: dict[str, Any]) -> bool:
    try:
        _hyperparameters(group, 1, False)
    except (Error, KeyError, TypeError, ValueError, OverflowError, RuntimeError):
        return False
    return True


def _is_updated_by_copy(parameter: torch.Tensor) -> bool:
    """It has memory that is not the engine's, or it was made from an offloaded one's `data`."""
    return isinstance(parameter, SharedParameter | StoredTensor)


def _is_for_the_engine(parameter: torch.Tensor) -> bool:
    return find_tracker(parameter) is not None or engine_can_update(parameter)


def _step_count(count: int) -> torch.Tensor:
    return torch.tensor(
        count, dtype=torch.float32 if count < 2**24 else torch.float64, device="cpu"
    )


def _make_room(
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


def _hyperparameters(group: dict[str, Any], step: int, continues: bool) -> _native.AdamWStep:
    lr, eps, decay = (float(group[key]) for key in ("lr", "eps", "weight_decay"))
    beta1, beta2 = map(float, group["betas"])
    if group.get("amsgrad"):
        raise Error("overspill.AdamW does not support amsgrad. Use torch.optim.AdamW for it.")
    if not (lr >= 0 and eps >= 0 and decay >= 0 and 0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(
            f"Invalid AdamW settings: lr={lr}, eps={eps} and weight_decay={decay} must not be "
            f"negative, and betas=({beta1}, {beta2}) must lie in [0, 1)"
        )
    return _native.AdamWStep(
        lr, beta1, beta2, eps, decay, bool(group.get("maximize")), step, continues
    )
