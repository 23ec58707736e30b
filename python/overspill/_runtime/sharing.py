"""What is outside the budgets because a script refers to its memory."""

from collections.abc import Iterator

import torch
from torch import nn

from .._tensors.holder import Holder
from .._tensors.state_store import followed
from .._tensors.stored import StoredTensor
from .._torch.aliases import overlapping
from .tracker import Tracker, find_tracker


def shared_bytes(model: nn.Module) -> dict[str, int]:
    """By the parameter's name, with `.grad` or `.exp_avg` after it for what belongs to one."""
    parameters = dict(model.named_parameters())
    ordinary = [p for p in parameters.values() if type(p) is nn.Parameter and not find_tracker(p)]
    aliases = overlapping(p for p in ordinary if p.layout == torch.strided and not p.is_meta)
    sizes = {name: p.nbytes for name, p in parameters.items() if p in aliases}
    for name, parameter in parameters.items():
        sizes |= {name + part: size for part, size in _parts_of(parameter) if size}
    names = {id(parameter): name for name, parameter in parameters.items()}
    for parameter_id, key, holder in followed():
        if parameter_id in names and (size := _mirrored_bytes(holder)):
            sizes[f"{names[parameter_id]}.{key}"] = size
    return sizes


def shared_weight_bytes(tracker: Tracker) -> int:
    return tracker.weight.like.nbytes if tracker.is_shared else _mirrored_bytes(tracker.weight)


def _parts_of(parameter: torch.Tensor) -> Iterator[tuple[str, int]]:
    if (tracker := find_tracker(parameter)) is None:
        return
    yield "", shared_weight_bytes(tracker)
    gradient = parameter.grad
    if isinstance(gradient, StoredTensor):
        yield ".grad", _mirrored_bytes(gradient.holder)
    elif gradient is not None and not gradient.is_sparse:
        yield ".grad", gradient.nbytes
    for field in tracker.weight.tiling.state.values():
        yield f".{field.name}", _mirrored_bytes(field)


def _mirrored_bytes(holder: Holder) -> int:
    return sum(m.values.nbytes for m in holder.mirrors if m.is_in_use() and not m.is_lease)
