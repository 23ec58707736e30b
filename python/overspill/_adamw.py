"""AdamW, with its state and its arithmetic in the engine."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from . import _interop as interop
from . import _native
from . import _torch_private as private
from ._native import Engine, Error
from ._optimizer_state import StateHome, check_saved_state, host_homes
from ._runtime import find_record


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with fp32 master weights and moments kept within the model's budgets.

    `step` returns before the update has finished, and each weight's next use waits for its own.
    On parameters that were never offloaded, the state goes to the host and `step` waits.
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
    ) -> None:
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
            _hyperparameters(group, 1)
        self._homes: dict[torch.Tensor, StateHome] = {}
        self._token = object()
        _make_room([p for p in self._parameters() if p.requires_grad])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = {
            parameter: group
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None and parameter.numel() > 0
        }
        self._find_homes(list(groups))
        by_engine = defaultdict(list)
        for parameter in groups:
            by_engine[self._homes[parameter].engine].append(parameter)
        for engine, parameters in by_engine.items():
            self._step_engine(engine, parameters, groups)
        return loss

    def _step_engine(
        self, engine: Engine, parameters: list[torch.Tensor], groups: dict[torch.Tensor, Any]
    ) -> None:
        steps, counts, gradients = [], [], []
        for parameter in parameters:
            home = self._homes[parameter]
            counts.append(int(self.state[parameter].get("step", 0)) + 1)
            settings = _hyperparameters(groups[parameter], counts[-1])
            if (record := find_record(parameter)) is not None:
                record.runtime.settle()
                record.take_gradient(parameter)
                steps.append(_native.ParameterStep(home.index, settings))
                continue
            assert parameter.grad is not None
            gradients.append(interop.conform(parameter.grad, home.like, home.device))
            addresses = interop.address_of(parameter), interop.address_of(gradients[-1])
            edited = home.seen_version not in (-1, private.version(parameter))
            steps.append(_native.ParameterStep(home.index, settings, *addresses, edited))

        engine.step(steps, private.current_stream(home.device))

        for parameter, count in zip(parameters, counts, strict=True):
            self.state[parameter]["step"] = torch.tensor(count)
            if (record := find_record(parameter)) is not None:
                record.count_change(parameter)
            else:
                torch.autograd.graph.increment_version(parameter)
                self._homes[parameter].seen_version = private.version(parameter)

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, plus `master_extra`, which completes a 16-bit weight's fp32 master."""
        saved = super().state_dict()
        for key, parameter in zip(_keys(saved), self._parameters(), strict=True):
            if saved["state"].get(key):
                self._find_homes([parameter])
                saved["state"][key] = saved["state"][key] | self._homes[parameter].read()
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what this class or `torch.optim.AdamW` saved. Load the model's weights first."""
        states = {}
        for key, parameter in zip(_keys(state_dict), self._parameters(), strict=False):
            if state := state_dict["state"].get(key):
                check_saved_state(state, parameter, f"parameter {key}")
                states[parameter] = state
        # The base class would cast the moments to the weights' dtype, on the weights' device.
        super().load_state_dict(state_dict | {"state": {}})
        self._find_homes(list(states))
        for parameter, state in states.items():
            self._homes[parameter].write(state)
            self._homes[parameter].seen_version = -1
            self.state[parameter]["step"] = torch.tensor(int(state["step"]))

    def __getstate__(self) -> dict[str, Any]:
        raise Error("overspill.AdamW cannot be pickled or copied. Save its state_dict().")

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _find_homes(self, parameters: Sequence[torch.Tensor]) -> None:
        """Gives each parameter a home for its state, and checks that the state there is ours."""
        _make_room([p for p in parameters if p not in self._homes])
        for parameter in parameters:
            record, home = find_record(parameter), self._homes.get(parameter)
            started = bool(self.state.get(parameter))
            if record is not None and record.state_owner is not self._token:
                if started:
                    raise Error(
                        f"the optimizer state of {record.weight.name} is gone: another "
                        "overspill.AdamW has stepped it since, or it was offloaded in "
                        "mid-training. Keep to one optimizer for each parameter."
                    )
                weight = record.weight
                self._homes[parameter] = StateHome(
                    weight.engine, weight.index, weight.like, weight.device
                )
                record.state_owner = self._token
            elif record is None and home is not None and not home.still_fits(parameter):
                if started:
                    raise Error(
                        "a parameter changed its shape, dtype or device in mid-training. "
                        "Make a new overspill.AdamW."
                    )
                del self._homes[parameter]
        if any(parameter not in self._homes for parameter in parameters):
            # Others that will need a home later share the engine that is made now.
            wanted = set(parameters)
            self._homes |= host_homes(
                [
                    p
                    for p in self._parameters()
                    if p not in self._homes
                    and find_record(p) is None
                    and (p in wanted or (p.requires_grad and p.numel() > 0))
                ]
            )


def _keys(state_dict: dict[str, Any]) -> list[Any]:
    return [key for group in state_dict["param_groups"] for key in group["params"]]


def _make_room(parameters: Sequence[torch.Tensor]) -> None:
    """Places the state of the offloaded ones, so that a job that cannot fit fails at once."""
    indices = defaultdict(list)
    for record in filter(None, map(find_record, parameters)):
        indices[record.runtime].append(record.weight.index)
    for runtime, of_runtime in indices.items():
        runtime.settle()
        runtime.engine.prepare_training(of_runtime, True)


def _hyperparameters(group: dict[str, Any], step: int) -> _native.AdamWStep:
    lr, eps, decay = (float(group[key]) for key in ("lr", "eps", "weight_decay"))
    beta1, beta2 = map(float, group["betas"])
    if group.get("amsgrad"):
        raise Error("overspill.AdamW does not support amsgrad. Use torch.optim.AdamW for it.")
    if not (lr >= 0 and eps >= 0 and decay >= 0 and 0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(
            f"Invalid AdamW settings: lr={lr}, eps={eps} and weight_decay={decay} must not be "
            f"negative, and betas=({beta1}, {beta2}) must lie in [0, 1)"
        )
    return _native.AdamWStep(lr, beta1, beta2, eps, decay, bool(group.get("maximize")), step)
