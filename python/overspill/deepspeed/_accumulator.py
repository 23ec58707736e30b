"""The gradients between one update and the next."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._native import Error


class Accumulator:
    """From ZeRO stage 2 on, DeepSpeed takes gradients off the parameters until the update.

    Scripts depend on that: they call `zero_grad` before every micro-batch, and lose nothing. With
    `hides`, this does the same. The gradients themselves stay where the engine put them.
    """

    def __init__(self, module: nn.Module, hides: bool) -> None:
        self._module = module
        self._hides = hides
        self._hidden: dict[nn.Parameter, torch.Tensor] = {}
        self.passes = 0

    def add(self, loss: torch.Tensor, retain_graph: bool) -> None:
        self._restore()
        loss.backward(retain_graph=retain_graph)
        self.passes += 1
        if self._hides:
            self._hidden = {p: p.grad for p in self._module.parameters() if p.grad is not None}
            self._module.zero_grad()

    def finish(self) -> int:
        """Leaves the sum on the parameters, and returns how many backward passes made it."""
        self._restore()
        passes, self.passes = self.passes, 0
        return passes

    def refuse_direct_step(self, *_: Any) -> None:
        """A hook for the optimizer."""
        if self.passes:
            raise Error("after engine.backward, call engine.step() and not optimizer.step()")

    def _restore(self) -> None:
        """Ctrl-C may have cut the hiding short, or an earlier call."""
        for parameter, gradient in self._hidden.items():
            if parameter.grad is None:
                parameter.grad = gradient
            elif parameter.grad is not gradient:
                self._hidden = {}
                raise direct_backward_error()
        self._hidden = {}


def zero_missing_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """DeepSpeed updates a weight that went unused, where PyTorch leaves it alone."""
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            zero = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
            # Through autograd, so that it is kept within the budgets like any other.
            torch.autograd.backward([parameter], [zero.expand(parameter.shape)])


def direct_backward_error() -> Error:
    return Error(
        "a gradient did not come from engine.backward, so it is not scaled for accumulation or "
        "fp16. Call engine.backward(loss) in place of loss.backward()."
    )
