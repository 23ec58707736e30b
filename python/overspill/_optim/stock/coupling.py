"""Refusing the optimizers whose update of one parameter depends on the others."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..._native import Error
from ..._torch import private
from .alone import StepsAlone

# Those that a trial cannot run, or whose coupling it might not reach in its few steps.
_COUPLED = "LBFGS", "Prodigy", "DAdapt", "DoG", "LDoG", "FusedLAMB", "Lomo", "AdaLomo", "SAM"
_STEPS = 3


def check_uncoupled(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer)
    if any(isinstance(each, torch.optim.Optimizer) for each in vars(optimizer).values()):
        raise Error(f"{kind.__name__} wraps another optimizer. Offload that one, and then wrap it.")
    if optimizer.defaults.get("differentiable"):
        raise Error(f"{kind.__name__} is differentiable, so its state cannot be offloaded")
    is_named = any(each.__name__.startswith(_COUPLED) for each in kind.__mro__)
    if is_named or (not kind.__module__.startswith("torch.optim") and _is_coupled(optimizer)):
        raise Error(
            f"{kind.__name__} couples its parameters, so it cannot update one at a time within "
            "the budgets. Use it without overspill.offload, or choose another optimizer."
        )


def _is_coupled(optimizer: torch.optim.Optimizer) -> bool:
    """Whether two small matrices move otherwise together than alone."""
    try:
        together, alone = _moves(optimizer, False), _moves(optimizer, True)
    except Exception:  # It needs other shapes, another device, or state from its constructor.
        return False
    return bool((together - alone).norm() > 1e-3 * together.norm())


def _moves(optimizer: torch.optim.Optimizer, one_at_a_time: bool) -> torch.Tensor:
    likeness: Any = object.__new__(type(optimizer))
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        start = torch.randn(2, 8, 8) / 100
        parameters = [nn.Parameter(each.clone()) for each in start]
        group = optimizer.param_groups[0] | {"params": parameters, "param_names": ["a", "b"]}
        group["lr"] = group.get("lr") or group.get("initial_lr")  # A schedule may start from 0.
        vars(likeness).update(vars(optimizer), state=defaultdict(dict), param_groups=[group])
        private.drop_step_hooks(likeness)
        for step in range(_STEPS):
            for position, parameter in enumerate(parameters):
                # Of unlike sizes, and large enough to be clipped.
                parameter.grad = torch.randn(8, 8) * 10.0 ** ((position + step) % 3)
            if not one_at_a_time:
                private.step_without_hooks(likeness)
                continue
            steps = StepsAlone(likeness)
            for position, parameter in enumerate(parameters):
                state = likeness.state[parameter]
                likeness.state[parameter] = steps.run(group, position, parameter, state)
            steps.conclude()
    return torch.stack([each.detach() for each in parameters]) - start
