"""The gate between an expert's products, as one kernel on a GPU if a trial shows it to be usual.

In PyTorch's operators it makes a dozen strided passes over every token's row in every expert.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch

from .._native import GATE_PIECE
from .._torch import dispatch, private
from .._torch.interop import DTYPES
from .._torch.training_kernels import kernels_for


class Form(NamedTuple):
    """As `GateForm` in src/kernels/gate.h."""

    alternates: bool
    slope: float
    offset: float
    limit: float

    def apply(self, inputs: torch.Tensor) -> torch.Tensor:
        gate, up = (inputs[:, ::2], inputs[:, 1::2]) if self.alternates else inputs.chunk(2, 1)
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (up + self.offset) * gate * torch.sigmoid(self.slope * gate)


# By layer: what its gate depended on at its trial, and the result.
_tried = weakref.WeakKeyDictionary[Any, tuple[object, Form | None]]()


def gated(layer: Any, inputs: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """The layer's activation of each row, times that row's factor."""
    suits = inputs.dtype == factors.dtype and inputs.shape[1] % (2 * GATE_PIECE) == 0
    if suits and (kernels := kernels_for(inputs)) and (form := form_of(layer)):
        return _Gate.apply(inputs.contiguous(), factors.contiguous(), form, kernels)  # type: ignore[no-any-return]
    return private.apply_activation(layer, inputs) * factors


def form_of(layer: Any) -> Form | None:
    parts = list(layer.children())
    if not layer.has_gate or dispatch.has_any_hooks(parts) or any(map(_has_state, parts)):
        return None
    numbers = {name: n for name, n in vars(layer).items() if type(n) in (int, float)}
    code = [(type(part).forward, vars(part).get("forward")) for part in parts]
    settings = private.gate_function(layer), vars(layer).get("act_fn"), code, numbers
    if _tried.get(layer, [None])[0] != settings:
        _tried[layer] = settings, _trial(layer, numbers.get("alpha", 1), numbers.get("limit"))
    return _tried[layer][1]


def _has_state(part: torch.nn.Module) -> bool:
    return any(True for _ in part.parameters()) or any(True for _ in part.buffers())


def _trial(layer: Any, slope: float, limit: float | None) -> Form | None:
    forms = Form(False, 1, 0, math.inf), Form(True, slope, 1, math.inf if limit is None else limit)
    with private.without_modes(), torch.autocast("cpu", enabled=False):
        rows = torch.randn(6, 64, generator=torch.Generator().manual_seed(0), device="cpu")
        # Any clamping matters to the large rows.
        inputs = torch.stack([row.float() * 10 ** (at - 1) for at, row in enumerate(rows)])
        try:
            found = private.apply_activation(layer, inputs.clone())
            return next((f for f in forms if torch.allclose(found, f.apply(inputs))), None)
        except RuntimeError:  # It needs rows of the layer's own width.
            return None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: torch.Tensor, factors: torch.Tensor, form: Form, kernels: Any
    ) -> torch.Tensor:
        context.save_for_backward(inputs, factors)
        context.settings = form, kernels
        outputs = inputs.new_empty(len(inputs), inputs.shape[1] // 2)
        kernels.gate(*_operands(form, inputs, factors, outputs), 0, 0)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (inputs, factors), (form, kernels) = context.saved_tensors, context.settings
        if torch.is_grad_enabled():  # The gradient is to be differentiated in turn.
            inputs, factors = map(_differentiable, (inputs, factors))
            outputs = form.apply(inputs) * factors
            found = torch.autograd.grad(outputs, (inputs, factors), gradient, create_graph=True)
            return *found, None, None
        of_inputs, of_factors = torch.empty_like(inputs), torch.empty_like(factors)
        operands = _operands(form, inputs, factors, gradient := gradient.contiguous())
        kernels.gate(*operands, of_inputs.data_ptr(), of_factors.data_ptr())
        return of_inputs, of_factors, None, None


def _differentiable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def _operands(form: Form, *tensors: torch.Tensor) -> tuple[Any, ...]:
    """The last has the outputs' shape."""
    last = tensors[-1]
    addresses = (tensor.data_ptr() for tensor in tensors)
    return private.current_stream(last.device), DTYPES[last.dtype], *form, *last.shape, *addresses
