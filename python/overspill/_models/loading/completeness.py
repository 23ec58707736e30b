"""Refusing a checkpoint that does not fill its model. transformers would make the rest up."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from ..._files.gguf.config import config_of
from ..._files.model.hub import hub_arguments
from ..._files.model.quantization import unsupported
from ..._native import FormatError
from ..._torch.interop import dtype_name
from .classes import is_in_head
from .deferred import DeferredTensor
from .request import LoadRequest

# Published checkpoints leave these out: a summary that their head does not use, and what takes the
# place of inputs that are masked in training.
_OPTIONAL = {"pooler", "masked_spec_embed", "mask_token"}
_SCALES = {"weight_scale", "weight_scale_inv", "scale_weight", "scale", "SCB"}


def check_no_scales(source: str, saved: Mapping[str, torch.Tensor], unused: set[str]) -> None:
    """Some quantized files do not say so in their config. Their codes would pass for values."""
    scales = [name for name in unused if name.rpartition(".")[2] in _SCALES]
    narrow = {each.dtype for each in saved.values() if each.itemsize == 1} - {torch.bool}
    if scales and narrow:
        kind = min(map(dtype_name, narrow))
        raise unsupported(source, kind, f"its tensor {min(scales)}")


def check_no_codes(request: LoadRequest, model: Any, saved: Mapping[str, torch.Tensor]) -> None:
    """transformers would cast codes that have lost their scales, as if they were values."""
    for name, weight in model.named_parameters() if request.quantization else ():
        # Its ranges follow it through any change of name.
        ranges = weight.ranges() if isinstance(weight, DeferredTensor) else None
        parts: list[Any] = ranges or [saved.get(name, weight)]
        for dtype in (part.dtype for part in parts if weight.is_floating_point()):
            if dtype.itemsize == 1 or not dtype.is_floating_point:
                raise FormatError(
                    f"{name} in {request.base} is {dtype_name(dtype)} and has no scales, but its "
                    "quantization_config needs floats there"
                )


def check_complete(request: LoadRequest, model: Any, missing: set[str]) -> None:
    """What the caller's settings add, such as cross-attention, is new and so may be missing."""
    if needed := _needed(request, model, missing):
        _refuse(request, needed & _weights_as_saved(request, model))


def check_mostly_there(request: LoadRequest, model: Any, missing: set[str]) -> None:
    """Most of a model must not be made up in memory, only to be refused."""
    untied = missing - model.all_tied_weights_keys.keys()
    if len(untied) > len(model.state_dict()) / 2:
        _refuse(request, _needed(request, model, untied))


def _needed(request: LoadRequest, model: Any, missing: set[str]) -> set[str]:
    return {
        name
        for name in _weights_of(model) & missing
        if _OPTIONAL.isdisjoint(name.split("."))
        and not (request.allows_new_head and is_in_head(model, name))
    }


def _weights_of(model: Any) -> set[str]:
    return {name for name, _ in model.named_parameters(remove_duplicate=False)}


def _weights_as_saved(request: LoadRequest, model: Any) -> set[str]:
    """Under the checkpoint's own config, if that alone makes such a model."""
    with contextlib.suppress(Exception), torch.device("meta"):
        hub = hub_arguments(request.arguments)
        kind, gguf = type(model.config), request.gguf
        model = type(model)(config_of(gguf) if gguf else kind.from_pretrained(request.base, **hub))
    return _weights_of(model)


def _refuse(request: LoadRequest, names: set[str]) -> None:
    if names:
        raise FormatError(
            f"{request.base} has no tensor for {min(names)}. Download it again, or if this is a "
            "new head, pass auto_class."
        )


def check_shapes(request: LoadRequest, info: Any, allows_mismatch: bool) -> None:
    for name, saved, expected in () if allows_mismatch else sorted(info.mismatched_keys):
        raise FormatError(
            f"{name} in {request.base} has shape {list(saved)}, but its config needs "
            f"{list(expected)}. If it is a head to replace, pass ignore_mismatched_sizes=True."
        )
