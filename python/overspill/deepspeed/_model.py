"""Giving a model the dtype and the budgets that a config asks for."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._models.offload import offload
from .._native import Error
from .._runtime.tracker import find_tracker
from .._sharding.order import rank_count
from .._sharding.weight import order_of
from .._torch import interop
from ._construction import convert
from ._settings import Settings


def prepare_model(
    model: nn.Module, settings: Settings, device: interop.DeviceLike = None
) -> torch.device:
    """Converts and offloads it, unless it is offloaded already. Returns where it computes."""
    dtype = settings.dtype
    for buffer in model.buffers():
        if settings.buffer_dtype and buffer.is_floating_point():
            buffer.data = buffer.data.to(settings.buffer_dtype)
    offloaded = [parameter for parameter in model.parameters() if find_tracker(parameter)]
    if not offloaded:
        for parameter in model.parameters():
            if dtype and parameter.is_floating_point() and parameter.dtype != dtype:
                convert(parameter, dtype)
        arguments = {"device": device, **settings.offload_arguments}
        offload(model, **arguments)
        return interop.resolve_device(arguments["device"])
    if rank_count() > 1 and order_of(offloaded) is None:
        raise Error(
            "the model was offloaded before the process group existed, so it is not sharded. Call "
            "overspill.deepspeed.init_distributed(), or make the TrainingArguments, before that."
        )
    if dtype and all(parameter.dtype != dtype for parameter in offloaded):
        raise Error(
            f"{settings.name} asks for {dtype}, but the model is offloaded in "
            f"{offloaded[0].dtype}. Pass dtype={dtype} to overspill.load, or convert the model "
            "before overspill.offload."
        )
    if settings.offload_arguments:
        warnings.warn(
            f"The model is offloaded already, so it keeps its own settings and not those from "
            f"{settings.name}: {dict(settings.offload_arguments)}. Pass them to overspill.load.",
            stacklevel=3,
        )
    return offloaded[0].device


def cast_inputs(inputs: Any, dtype: torch.dtype) -> Any:
    """Converts the floating-point tensors in a batch."""
    if isinstance(inputs, torch.Tensor):
        return inputs.to(dtype) if inputs.is_floating_point() else inputs
    if isinstance(inputs, Mapping):
        return {key: cast_inputs(value, dtype) for key, value in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(cast_inputs(item, dtype) for item in inputs)
    return inputs
