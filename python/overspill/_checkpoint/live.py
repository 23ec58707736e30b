"""The tensors of a running job, and the engines that move them to and from a checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._native import CheckpointWriter, DType, Error, Field, ParameterSpec, Section, Values
from .._optim.adamw import AdamW
from .._optim.settings import parameters_of
from .._pool import Handle, choose_pool, open_pool
from .._runtime.tracker import find_held, find_tracker
from .._sharding.weight import ShardedTiling
from .._tensors import byte_moments
from .._tensors.state_field import StateField
from .._tensors.stored import StoredTensor
from .._tensors.tiling import Tiling, like_section
from .._tensors.weight import Weight
from .._torch import interop, private

FILE_NAME = "checkpoint.overspill"
OUTSIDE = "the optimizer's own parameter "


class Carrier(NamedTuple):
    handle: Handle
    device: torch.device

    @property
    def stream(self) -> int:
        return private.current_stream(self.device)


def _plain_name(name: str) -> str:
    """Without what torch.compile adds."""
    return name.replace("_orig_mod.", "")


def unwrapped(optimizer: Any) -> torch.optim.Optimizer | None:
    """accelerate wraps optimizers."""
    if (inner := getattr(optimizer, "optimizer", None)) is not None:
        return unwrapped(inner)
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise Error(
            f"optimizer is a {type(optimizer).__name__}. Pass one optimizer or None; a second one "
            "can have a checkpoint of its own."
        )
    return optimizer


def kind_of(optimizer: torch.optim.Optimizer) -> str:
    kind = type(optimizer)
    return (
        "overspill.AdamW"
        if isinstance(optimizer, AdamW)
        else f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    )


def named_tensors(
    model: nn.Module, optimizer: torch.optim.Optimizer | None
) -> dict[str, torch.Tensor]:
    """Parameters, with any that only the optimizer has, and the buffers that `state_dict` has."""
    tensors: dict[str, torch.Tensor] = {_plain_name(n): p for n, p in model.named_parameters()}
    known = set(tensors.values())
    for path, module in model.named_modules():
        for name, buffer in private.persistent_buffers(module).items():
            tensors[_plain_name(f"{path}.{name}".lstrip("."))] = buffer
    outside = [p for p in parameters_of(optimizer) if p not in known] if optimizer else []
    return tensors | {f"{OUTSIDE}{position}": p for position, p in enumerate(outside)}


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        _plain_name(f"{path}.").rstrip("."): module
        for path, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def settle(tensors: Iterable[torch.Tensor]) -> None:
    """Hands the engines any writes that they have not heard of."""
    for runtime in {tracker.runtime for tracker in map(find_tracker, tensors) if tracker}:
        runtime.begin_use()


def note_restored(tensors: Iterable[torch.Tensor]) -> None:
    """The engines have changed these, so whatever mirrors them must follow."""
    for tensor in tensors:
        if (tracker := find_tracker(tensor)) is not None:
            tracker.weight.push()
        elif isinstance(tensor, StoredTensor):
            tensor.holder.push()


def held_in_engine(tensor: torch.Tensor) -> tuple[Tiling, Field] | None:
    if (tracker := find_held(tensor)) is not None:
        return tracker.weight.tiling, Field.WEIGHT
    holder = tensor.holder if isinstance(tensor, StoredTensor) and tensor.is_whole else None
    if holder is not None:
        holder.pull()
    if isinstance(holder, StateField):
        return holder.tiling, holder.field
    return (holder.tiling, Field.WEIGHT) if isinstance(holder, Weight) else None


def carrier_for(tensors: Sequence[torch.Tensor]) -> Carrier:
    """A handle to move ordinary tensors: the job's own, or else one in the automatic pool."""
    for tiling, _ in filter(None, map(held_in_engine, tensors)):
        return Carrier(tiling.handle, tiling.device)
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), interop.CPU)
    # Staging buffers are sized by the largest parameter.
    largest = max([1, *(tensor.numel() for tensor in tensors)])
    specs = [ParameterSpec("the largest tensor", largest, DType.FLOAT32, [], True)]
    return Carrier(Handle(open_pool(choose_pool(), device), specs), device)


def is_within_reach(tensor: torch.Tensor, carrier: Carrier) -> bool:
    """Whether the engine can copy an ordinary tensor as one run of bytes."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.device in (interop.CPU, carrier.device)
        and private.is_dense(tensor.detach())
        and not (tensor.is_conj() or tensor.is_neg())
    )


def by_handle(
    tensors: dict[int, tuple[str, torch.Tensor]], carrier: Carrier
) -> dict[Carrier, dict[int, Values]]:
    """Sorts named tensors by the engine that can reach them. Those with no elements need none."""
    groups: dict[Carrier, dict[int, Values]] = defaultdict(dict)
    for key, (name, tensor) in tensors.items():
        if (held := held_in_engine(tensor)) is not None:
            tiling, field = held
            groups[Carrier(tiling.handle, tiling.device)][key] = _values_at(name, tiling, field)
        elif tensor.numel() > 0:
            groups[carrier][key] = Values(name, interop.address_of(tensor), tensor.nbytes)
    return groups


def _values_at(name: str, tiling: Tiling, field: Field) -> Values:
    values = Values(name, tiling.indices, field)
    if isinstance(tiling, ShardedTiling):
        whole, own = tiling.like_section(field), tiling.shard.like_section(field)
        before = torch.empty(tiling.portion.begin, dtype=tiling.like.dtype, device="meta")
        values.bytes_before = like_section(before, field, tiling.moments_dtype).nbytes
        values.bytes_after = whole.nbytes - values.bytes_before - own.nbytes
    return values


def write_sections(
    tensors: dict[int, tuple[str, torch.Tensor]], carrier: Carrier, to: CheckpointWriter | None
) -> dict[int, Section]:
    """Without a writer, only takes their checksums. Sharded ones are gathered one at a time."""
    if any(_is_sharded(tensor) for _, tensor in tensors.values()):
        each_alone = (
            write_sections({k: (n, _whole(t))}, carrier, to) for k, (n, t) in tensors.items()
        )
        return {key: section for written in each_alone for key, section in written.items()}
    sections: dict[int, Section] = {}
    for each, values in by_handle(tensors, carrier).items():
        sections |= zip(
            values, each.handle.save(list(values.values()), to, each.stream), strict=True
        )
    return sections


def _is_sharded(tensor: torch.Tensor) -> bool:
    return (held := held_in_engine(tensor)) is not None and isinstance(held[0], ShardedTiling)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    tiling, field = held_in_engine(tensor) or (None, Field.WEIGHT)
    if not isinstance(tiling, ShardedTiling):
        return tensor
    whole = tiling.gather(field)
    return byte_moments.encode(field, whole) if tiling.is_encoded(field) else whole


def fingerprints(weights: dict[int, tuple[str, torch.Tensor]], carrier: Carrier) -> dict[int, int]:
    """The checksums of their values. One that is still as it was loaded is read only once."""
    tilings = {key: held[0] for key, (_, w) in weights.items() if (held := held_in_engine(w))}
    as_loaded = {key: tiling for key, tiling in tilings.items() if tiling.is_as_loaded()}
    found = {k: p.loaded_checksum for k, p in as_loaded.items() if p.loaded_checksum is not None}
    unknown = {key: named for key, named in weights.items() if key not in found}
    found |= {key: each.checksum for key, each in write_sections(unknown, carrier, None).items()}
    for key, tiling in as_loaded.items():
        tiling.loaded_checksum = found[key]
    return found
