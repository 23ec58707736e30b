"""Turning each way that DeepSpeed is given an optimizer into `overspill.AdamW`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from .._native import Error
from .._optim.adamw import AdamW
from .._optim.settings import parameters_of
from ._settings import Settings

OptimizerChoice = Optimizer | Callable[[list[Any]], Optimizer] | None


class FusedAdam(AdamW):
    """`overspill.AdamW`, with the arguments and defaults of DeepSpeed's class of this name."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)
        if not all(group.get("bias_correction", bias_correction) for group in self.param_groups):
            raise Error("overspill does not support bias_correction=False. Leave it on.")
        if not adam_w_mode:
            _refuse_coupled_decay(self.param_groups)


class DeepSpeedCPUAdam(FusedAdam):
    """`overspill.AdamW`, with the arguments and defaults of DeepSpeed's class of this name."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if not fp32_optimizer_states:
            raise Error("overspill does not support fp32_optimizer_states=False. Leave it on.")
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )


def make_optimizer(
    choice: OptimizerChoice, parameters: list[Any], settings: Settings
) -> Optimizer | None:
    """The script's own optimizer comes before the config's. With neither, there is none."""
    if choice is None:
        if (adam := settings.adam) is None:
            return None
        choice = FusedAdam(parameters, adam_w_mode=adam.decoupled, **adam.arguments())
    optimizer = choice if isinstance(choice, Optimizer) else choice(parameters)
    # As DeepSpeed does, which shows in the length of `get_lr()`.
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        return _stand_in_for(optimizer)
    weights = parameters_of(optimizer)
    if not isinstance(optimizer, AdamW) and any(p.element_size() < 4 for p in weights):
        raise Error(
            f"overspill keeps fp32 master weights only for Adam and AdamW, so "
            f"{type(optimizer).__name__} would lose small updates. Use AdamW, or train in fp32."
        )
    return optimizer


def _stand_in_for(theirs: Optimizer) -> AdamW:
    """Shares its groups, so that a scheduler made for PyTorch's optimizer steers this one."""
    groups = theirs.param_groups
    _refuse_coupled_decay(group for group in groups if not group["decoupled_weight_decay"])
    ours = AdamW(groups)

    # Loading replaces the groups with new ones.
    def share_groups(optimizer: Optimizer) -> None:
        theirs.param_groups = optimizer.param_groups

    def refuse_step(*_: Any) -> None:
        raise Error("initialize has taken this optimizer over, so call engine.step() in its place")

    theirs.register_step_pre_hook(refuse_step)
    ours.register_load_state_dict_post_hook(share_groups)
    if theirs.state:
        ours.load_state_dict(theirs.state_dict())
        theirs.state.clear()
    share_groups(ours)
    return ours


def _refuse_coupled_decay(groups: Iterable[dict[str, Any]]) -> None:
    if any(group["weight_decay"] for group in groups):
        raise Error(
            "overspill's weight decay is always decoupled, so it does not support Adam with "
            "weight_decay outside adam_w_mode. Use AdamW, or set weight_decay to 0."
        )
