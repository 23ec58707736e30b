"""Computing a model's RMS norms with PyTorch's fused kernel, where a trial shows them to be that.

transformers spells one out in fp32. On a GPU that moves ten times the bytes, and keeps more.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .._torch import private
from .._torch.override import arounds_of, ends_in_its_class, override, override_beneath

_EPSILONS = "variance_epsilon", "eps"
_OFFSETS = 0.0, 1.0  # Some models store each weight less 1.
_Fused = tuple[Callable[[], Any], Callable[..., Any]]  # A norm, weakly, and its fused method.
_SPARED_BYTES = 6  # For each feature: a copy in fp32, and the normed value in bf16.
_spared = weakref.WeakKeyDictionary[nn.Module, int]()


def fuse_norms(model: nn.Module) -> None:
    """For a bf16 model on a GPU. Results change by rounding."""
    fused: list[_Fused] = []
    for module in model.modules():
        if hasattr(type(module), "set_use_kernels"):
            override(module, "set_use_kernels", functools.partial(_keeping, fused))
        weight = private.own_parameters(module).get("weight")
        is_norm = type(module).__name__.endswith("RMSNorm") and not any(module.children())
        if not (is_norm and weight is not None and weight.dim() == 1):
            continue
        if weight.dtype == torch.bfloat16 and (found := _settings_of(module, len(weight))):
            reference = weakref.ref(module)
            fused.append((reference, functools.partial(_forward, reference, *found)))
            _spared[module] = _SPARED_BYTES * len(weight)
    _install(fused)


def bytes_spared_by_fusing(layer: nn.Module) -> int:
    """What its norms no longer keep of each token for the backward pass."""
    return sum(_spared.get(module, 0) for module in layer.modules())


def _keeping(fused: list[_Fused], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """With the kernels package, each `train()` and `eval()` replaces or resets a norm's method."""
    stock(*args, **kwargs)
    _install(fused)


def _install(fused: list[_Fused]) -> None:
    """A kernel from the hub stays, as it is fused too."""
    for reference, around in fused:
        module = reference()
        if around not in arounds_of(module, "forward") and _is_stock(module):
            override_beneath(module, "forward", around)


def _is_stock(module: nn.Module) -> bool:
    return ends_in_its_class(module.forward, module, "forward")


def _settings_of(module: nn.Module, width: int) -> tuple[float, float] | None:
    """Its epsilon and its offset, if it computes the usual formula."""
    epsilon = next((vars(module)[name] for name in _EPSILONS if name in vars(module)), None)
    if not isinstance(epsilon, float):
        return None
    weight, *rows = torch.randn(5, width, generator=torch.Generator().manual_seed(0), device="cpu")
    # The epsilon matters to the small rows, and any clamping to the large ones.
    inputs = torch.stack([row * epsilon**0.5 * 1000**at for at, row in enumerate(rows)])[None]
    try:
        trial = copy.copy(module)
        private.set_own_parameters(trial, {"weight": weight})
        found = type(module).forward(trial, inputs)
        expected = (functional.rms_norm(inputs, [width], weight + n, epsilon) for n in _OFFSETS)
        matches = [torch.allclose(found, each, 1e-5, 1e-6) for each in expected]
    except Exception:  # Each norm that needs more than this has its own way of saying so.
        return None
    return (epsilon, _OFFSETS[matches.index(True)]) if any(matches) else None


def _forward(
    reference: Callable[[], Any],
    epsilon: float,
    offset: float,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    weight = reference().weight
    if len(args) != 1 or kwargs or args[0].dtype != weight.dtype:
        return forward(*args, **kwargs)
    if not offset:
        return functional.rms_norm(args[0], weight.shape, weight, epsilon)
    # In bf16, the sum with 1 would lose most of a small weight.
    normed = functional.rms_norm(args[0], weight.shape, None, epsilon)
    return torch.addcmul(normed, normed, weight)
