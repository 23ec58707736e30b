"""Saving weights for the backward pass by reference, so that autograd keeps none resident."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .._native import Access, BudgetError, Error
from .._tensors.weight import Cast, Weight
from .._torch import private
from .._torch.tracebacks import dropping_locals
from .activations import check_unchanged, keep, take_kept
from .parameter import LeasedParameter, SharedParameter
from .tracker import SavedValues, Tracker, find_held, tracker_of

Resident = dict[int, nn.Parameter]  # A block's weights, by the address of the leased memory.
_NOTHING = torch.empty(0, device="cpu")


def aliased_weight(value: Any, resident: Resident) -> nn.Parameter | None:
    if type(value) not in (torch.Tensor, LeasedParameter) or value.layout != torch.strided:
        return None
    return resident.get(private.storage_address(value))


def _cast_by_autocast(resident: Resident) -> list[nn.Parameter]:
    return [
        weight
        for weight in resident.values()
        if torch.is_autocast_enabled(kind := weight.device.type)
        and weight.dtype != torch.get_autocast_dtype(kind)
    ]


def _weight_copied_to(tensor: torch.Tensor, weights: list[nn.Parameter]) -> nn.Parameter | None:
    """The one of which `tensor` is a copy in another dtype, or a view of such a copy."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return None
    whole = private.base_of(tensor)
    if tensor.dtype != whole.dtype or whole.storage_offset() or private.version(whole):
        return None
    form = whole.shape, whole.stride(), whole.device, whole.requires_grad
    for weight in weights:
        is_alike = form == (weight.shape, weight.stride(), weight.device, weight.requires_grad)
        # Only a trainable weight leaves a trace in the graph.
        if is_alike and (
            private.leaf_that_was_cast(whole) is weight
            if weight.requires_grad
            else torch.equal(whole, weight.to(whole.dtype))
        ):
            return weight
    return None


class _SavedWeight(NamedTuple):
    parameter: nn.Parameter
    tracker: Tracker
    # None if the parameter itself was saved. As in PyTorch, that takes what `data` is assigned.
    values: SavedValues | None
    version: tuple[int, int]
    dtype: torch.dtype
    geometry: tuple[torch.Size, tuple[int, ...], int]
    # Unpacked first, so that checkpointing recomputes before this weight takes up room.
    token: Any
    cast: Cast | None


def _version_of(parameter: nn.Parameter, tracker: Tracker) -> tuple[int, int]:
    return private.version(parameter), private.version(tracker.stored)


def _watch_cast(parameter: nn.Parameter, tensor: torch.Tensor) -> Cast | None:
    tracker, version = tracker_of(parameter), private.version(parameter)
    if tensor.dtype == parameter.dtype:
        return None
    cast = Cast(private.base_of(tensor).detach(), lambda: private.version(parameter) == version)
    tracker.weight.casts.add(cast)
    return cast


def _fetch(weight: Weight) -> torch.Tensor:
    try:
        return weight.lease(Access.READ)
    except BudgetError:
        # A compiled block or a second-order graph holds many weights at once.
        return weight.lasting().to(weight.device)


def saving_by_reference(resident: Resident) -> private.SavedTensorHooks:
    """Only the innermost hooks apply, so these pass other tensors on to checkpointing's."""
    enclosing = private.enclosing_saved_tensor_hooks()
    outer_pack, outer_unpack = enclosing or (keep, take_kept)
    # Under checkpointing a cast is dropped anyway, and telling one can mean waiting for the GPU.
    casts_last = not (private.in_backward() or private.is_checkpoints_hook(outer_pack))
    cast = _cast_by_autocast(resident) if casts_last else []
    return partial(_pack, resident, cast, outer_pack), partial(_unpack, outer_unpack)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pack(
    resident: Resident, cast: list[nn.Parameter], outer_pack: Any, tensor: torch.Tensor
) -> Any:
    parameter = tensor if type(tensor) is SharedParameter else aliased_weight(tensor, resident)
    if parameter is None or tensor.dtype != parameter.dtype:
        parameter = _weight_copied_to(tensor, cast) if cast else None
    if parameter is None:
        return outer_pack(tensor)
    geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    token = outer_pack(_NOTHING) if outer_pack is not keep else None
    tracker, watched = tracker_of(parameter), _watch_cast(parameter, tensor)
    values = None if tensor is parameter else tracker.saved_values()
    version = _version_of(parameter, tracker)
    return _SavedWeight(parameter, tracker, values, version, tensor.dtype, geometry, token, watched)


@dropping_locals
def _unpack(outer_unpack: Callable[[Any], torch.Tensor], saved: Any) -> torch.Tensor:
    if type(saved) is not _SavedWeight:
        return outer_unpack(saved)
    if outer_unpack is not take_kept:
        outer_unpack(saved.token)
    if saved.cast is not None and saved.cast.values is not None:
        return saved.cast.values.as_strided(*saved.geometry)
    parameter, tracker = saved.parameter, saved.tracker
    if saved.cast is not None and saved.cast.is_lost:
        raise Error(
            f"{tracker.weight.name} is sharded, and changed after the forward pass that "
            "autocast made with it. Call backward before the step or the write."
        )
    tracker.runtime.settle()
    check_unchanged(tracker.weight.name, _version_of(parameter, tracker) == saved.version)
    if saved.values is not None and saved.values.kept is not None:
        values = saved.values.kept.fetch()
    elif find_held(parameter) is None:
        return private.get_data(parameter)
    else:
        values = tracker.lend(_fetch(tracker.weight))
        if private.in_a_strangers_backward():  # It may write, and no block would notice.
            tracker.watch(values)
    return values if saved.values is None else values.to(saved.dtype).as_strided(*saved.geometry)
