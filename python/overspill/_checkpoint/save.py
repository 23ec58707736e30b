"""`overspill.save`."""

import contextlib
import json
import os
from typing import Any

import torch
from torch import nn

from .._files.encoded import encoded_of
from .._native import CheckpointWriter, Error
from .._optim.adamw import AdamW
from .._optim.saving import state_to_save
from .._optim.settings import parameters_of
from .._sharding.weight import order_of
from . import live, tree
from .entry import Form, ManifestEntry, can_hold


def save(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Writes a checkpoint into `folder`, within the budgets, replacing any earlier one atomically.

    It holds the weights and buffers, the optimizer's state and settings, and `extra`: numbers,
    text, bytes, tensors and arrays, in lists, tuples and dicts. Frozen weights that are still as
    `load` found them are not copied. For a sharded model every rank calls it, and rank 0 writes.
    """
    optimizer = live.unwrapped(optimizer)
    weights = live.named_tensors(model, optimizer)
    live.settle(weights.values())
    order = order_of(weights.values())
    with contextlib.nullcontext() if order is None else order.reading("overspill.save"):
        if order is None or order.world.rank == 0:
            _save(folder, model, weights, optimizer, extra)


def _save(
    folder: str | os.PathLike[str],
    model: nn.Module,
    weights: dict[str, torch.Tensor],
    optimizer: torch.optim.Optimizer | None,
    extra: Any,
) -> None:
    tensors: list[tuple[str, torch.Tensor]] = []

    def add(name: str, tensor: torch.Tensor) -> int:
        if not can_hold(tensor):
            raise Error(f"cannot save {name}: it is sparse, quantized or has no values")
        tensors.append((name if name.isprintable() else ascii(name), tensor))
        return len(tensors) - 1

    modules = live.modules_with_extra_state(model)
    manifest = {
        "model": {name: add(name, tensor) for name, tensor in weights.items()},
        "modules": {
            name: tree.encode(module.get_extra_state(), f"the extra state of {name}", add)
            for name, module in modules.items()
        },
        "optimizer": optimizer and _describe(optimizer, weights, add),
        "extra": tree.encode(extra, "extra", add),
    }
    path = os.path.join(os.path.expanduser(folder), live.FILE_NAME)
    with contextlib.closing(CheckpointWriter(path)) as writer:
        entries = _write(tensors, len(weights), writer)
        writer.commit(json.dumps(manifest | {"tensors": [entry.to_json() for entry in entries]}))


def _describe(optimizer: torch.optim.Optimizer, weights: dict[str, torch.Tensor], add: Any) -> Any:
    name_of = {tensor: name for name, tensor in weights.items()}
    names = [name_of[parameter] for parameter in parameters_of(optimizer)]
    saved = state_to_save(optimizer) if isinstance(optimizer, AdamW) else optimizer.state_dict()
    return {
        "kind": live.kind_of(optimizer),
        "groups": [
            {
                "parameters": [names[position] for position in group["params"]],
                "settings": tree.encode(
                    {key: value for key, value in group.items() if key != "params"},
                    "param_groups",
                    add,
                ),
            }
            for group in saved["param_groups"]
        ],
        "state": {
            names[position]: tree.encode(state, f"state[{names[position]!r}]", add)
            for position, state in sorted(saved["state"].items())
        },
    }


def _write(
    tensors: list[tuple[str, torch.Tensor]], weight_count: int, writer: CheckpointWriter
) -> list[ManifestEntry]:
    carrier = live.carrier_for([tensor for _, tensor in tensors])
    stored, referenced, entries = {}, {}, []
    for index, (name, tensor) in enumerate(tensors):
        held = live.held_in_engine(tensor)
        if held is None and not live.is_within_reach(tensor, carrier):
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(
                tensor.detach()
            )
        entries.append(
            ManifestEntry(
                name, Form.of(tensor if held is None else held[0].like_section(held[1])), 0, 0
            )
        )
        is_frozen = not tensor.requires_grad or encoded_of(tensor) is not None
        if index < weight_count and held and is_frozen and held[0].is_as_loaded():
            referenced[index] = name, tensor
        else:
            stored[index] = name, tensor

    for index, checksum in live.fingerprints(referenced, carrier).items():
        entries[index] = entries[index]._replace(offset=None, checksum=checksum)
    for index, section in live.write_sections(stored, carrier, writer).items():
        entries[index] = entries[index]._replace(offset=section.offset, checksum=section.checksum)
    return entries
