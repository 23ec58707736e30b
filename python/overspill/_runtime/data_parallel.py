"""`nn.DataParallel` around an offloaded model, whose weights can be on one card only."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._torch.override import override
from .._torch.wrappers import watch_wrappers
from .tracker import find_tracker


def keep_to_one_card(model: nn.Module) -> None:
    """For the wrappers that are in the model, and any that are put around it later."""
    watch_wrappers(_adapt)
    for module in model.modules():
        for child in module.children():
            _adapt(module, child)


def _adapt(wrapper: nn.Module, child: nn.Module) -> None:
    if isinstance(wrapper, nn.DataParallel) and _card_of(child) is not None:
        override(wrapper, "forward", functools.partial(_forward, weakref.ref(wrapper)))


def _card_of(model: nn.Module) -> int | None:
    devices = (
        tracker.weight.device for tracker in map(find_tracker, model.parameters()) if tracker
    )
    return next((device.index for device in devices if device.type == "cuda"), None)


def _forward(
    reference: Callable[[], Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs each card's part of the batch in turn, so the outputs are what they would have been."""
    wrapper = reference()
    card, count = _card_of(wrapper.module), len(wrapper.device_ids)
    if card is None or count < 2:
        return stock(*args, **kwargs)
    warnings.warn(
        f"An offloaded model runs on one card, so cuda:{card} takes all {count} parts of "
        "DataParallel's batch. To use every card, start the script with torchrun. For one card's "
        "batch, set CUDA_VISIBLE_DEVICES.",
        stacklevel=1,
    )
    positional, named = wrapper.scatter(args, kwargs, [card] * count)
    outputs = _one_by_one(wrapper.module, positional or [()], named or [{}])
    return wrapper.gather(outputs, wrapper.output_device)


def _one_by_one(model: nn.Module, positional: Sequence[Any], named: Sequence[Any]) -> list[Any]:
    # As with replicas, only the first part updates buffers such as batch norm's statistics.
    copies = [{name: b.clone() for name, b in model.named_buffers()} for _ in positional[1:]]
    return [
        torch.func.functional_call(model, buffers, args, kwargs)
        for buffers, args, kwargs in zip([{}, *copies], positional, named, strict=True)
    ]
