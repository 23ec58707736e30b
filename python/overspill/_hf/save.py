"""The stock `save_pretrained`, kept within the budgets."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._holders import Weight
from .._native import StorageError
from .._override import override
from .._stored import StoredTensor

_MOST_SHARD_BYTES = 2 * 10**9


def save_within_budgets(model: nn.Module) -> None:
    reference = weakref.ref(model)

    def save(stock: Callable[..., Any], save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        owner = reference()
        assert owner is not None
        folder = os.fspath(save_directory)
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise StorageError(f"cannot save the model to {folder}: {error.strerror}") from None
        if len(args) < 2:
            given = kwargs.get("state_dict")
            state = owner.state_dict() if given is None else given
            if len(args) < 4 and (shard_bytes := _make_room(state)):
                kwargs.setdefault("max_shard_size", shard_bytes)
            kwargs["state_dict"] = _on_host(state, folder)
        return stock(save_directory, *args, **kwargs)

    override(model, "save_pretrained", save)


def _weight_of(value: Any) -> Weight | None:
    holder = value.holder if isinstance(value, StoredTensor) else None
    return holder if isinstance(holder, Weight) else None


def _make_room(state: dict[str, Any]) -> int | None:
    """A shard takes RAM while it is written. Returns its largest size, if that must be limited."""
    weights = list(filter(None, map(_weight_of, state.values())))
    if all(w.device.type == "cpu" and w.engine.is_resident(w.index) for w in weights):
        return None
    engine = weights[0].engine
    engine.trim()
    return min(engine.report().budget_bytes["ram"] // 16, _MOST_SHARD_BYTES)


def _on_host(state: dict[str, Any], folder: str) -> dict[str, Any]:
    """Plain tensors backed by files. Tied weights share theirs, which is how they are recognised."""
    copies: dict[Weight, torch.Tensor] = {}
    result = dict(state)
    for key, value in state.items():
        if (weight := _weight_of(value)) is not None:
            if weight not in copies:
                copies[weight] = weight.lasting(folder)
            result[key] = value.part_of(copies[weight])
    return result
