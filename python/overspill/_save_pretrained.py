"""The stock `save_pretrained`, kept within the budgets."""

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

from ._drafts import drafting
from ._native import StorageError
from ._override import override
from ._pack import is_pack
from ._weight import Weight, weight_behind

_MOST_SHARD_BYTES = 2 * 10**9


def save_within_budgets(model: nn.Module) -> None:
    stock = getattr(model, "save_pretrained", None)
    if (
        stock is not None
        and {"state_dict", "max_shard_size"} <= inspect.signature(stock).parameters.keys()
    ):
        override(model, "save_pretrained", functools.partial(_save, weakref.ref(model)))


def _save(
    reference: Callable[[], Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    model = reference()
    call = inspect.signature(stock).bind(*args, **kwargs)
    folder = os.fspath(call.arguments["save_directory"])
    if is_pack(folder):
        raise StorageError(f"cannot save the model to {folder}: it holds a pack. Choose another.")
    given = call.arguments.pop("state_dict", None)
    state = model.state_dict() if given is None else given
    if shard_bytes := _make_room(state):
        call.arguments.setdefault("max_shard_size", shard_bytes)
    is_saving = True

    # Passed as an argument, the copies would all stay mapped until the call returned. This way
    # the stock code holds the only references, and drops them as it writes each shard.
    def substitute(_: nn.Module, state_dict: dict[str, Any], *__: Any) -> None:
        if is_saving:
            state_dict.clear()
            state_dict.update(_on_host(state, folder))

    try:
        with (
            model.register_state_dict_post_hook(substitute),
            _uploading_afterwards(model, folder, call),
            drafting(folder, variant=call.arguments.get("variant")) as draft,
        ):
            call.arguments["save_directory"] = os.fspath(draft)
            return stock(*call.args, **call.kwargs)
    finally:
        is_saving = False  # Ctrl-C may have kept the hook from being removed.


@contextlib.contextmanager
def _uploading_afterwards(model: Any, folder: str, call: inspect.BoundArguments) -> Iterator[None]:
    """With `push_to_hub`, the stock code would upload the draft, and a failure would discard it."""
    if not call.arguments.get("push_to_hub"):
        yield
        return
    call.arguments.setdefault("kwargs", {}).setdefault("repo_id", os.path.basename(folder))
    before = model._get_files_timestamps(folder) if os.path.isdir(folder) else {}
    with mock.patch.object(model, "_upload_modified_files") as upload:
        yield
    for (_, repository, _), options in upload.call_args_list:
        model._upload_modified_files(folder, repository, before, **options)


def _make_room(state: dict[str, Any]) -> int | None:
    """A shard takes RAM while it is written. Returns its largest size, if that must be limited."""
    weights = list(filter(None, map(weight_behind, state.values())))
    if all(w.is_at_hand() for w in weights):
        return None
    engine = weights[0].place.engine
    engine.trim()
    return min(engine.report().budget_bytes["ram"] // 16, _MOST_SHARD_BYTES)


def _on_host(state: dict[str, Any], folder: str) -> dict[str, Any]:
    """Plain tensors backed by files. Tied weights share theirs, and are recognised by that."""
    copies: dict[Weight, torch.Tensor] = {}
    result = dict(state)
    for key, value in state.items():
        if (weight := weight_behind(value)) is not None:
            if weight not in copies:
                copies[weight] = weight.lasting(folder)
            result[key] = value.part_of(copies[weight])
    return result
