"""What a script that was written for bitsandbytes expects of a quantized model."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._files.model.schemes import Quantization
from ..._runtime.tracker import find_tracker
from ..._torch.enclosure import enclose


def suit_qlora_scripts(model: Any, quantization: Quantization | None) -> None:
    # Of the marks for which prepare_model_for_kbit_training casts nothing to fp32, only this one
    # has no effect on transformers.
    model.hqq_quantized = True
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dim() == 1 and (tracker := find_tracker(parameter)):
                tracker.on_cast = functools.partial(_mix, weakref.ref(module), model.dtype)
    if quantization is not None and quantization.method == "bitsandbytes":
        # Whatever stops it from being imported would stop a script that looks for its class.
        with contextlib.suppress(ImportError, RuntimeError, OSError):
            from .linear4bit import show_as_linear4bit

            show_as_linear4bit(model)


def _mix(owner: Callable[[], nn.Module | None], dtype: torch.dtype) -> None:
    if (module := owner()) is not None:
        enclose(module, _MixedPrecision(next(module.parameters()).device, dtype))


class _MixedPrecision:
    """For a layer whose norm or bias has been cast. The layers around it keep the model's dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device_type, self._dtype = device.type, dtype

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._dtype == torch.float32 or torch.is_autocast_enabled(self._device_type):
            return forward(*args, **kwargs)
        with torch.autocast(self._device_type, self._dtype, cache_enabled=False):
            outputs = forward(*args, **kwargs)
        is_wide = isinstance(outputs, torch.Tensor) and outputs.dtype == torch.float32
        return outputs.to(self._dtype) if is_wide else outputs
