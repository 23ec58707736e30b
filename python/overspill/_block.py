"""Running a module with its weights resident."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from . import _interop as interop
from . import _torch_private as private
from ._native import Access
from ._parameter import OffloadedParameter, bind, unbind
from ._runtime import Runtime, record_of

_Resident = dict[int, nn.Parameter]  # By the address of the leased memory.
_NOTHING = torch.empty(0, device="cpu")


class Block:
    """Wraps the forward method of a module whose weights move as a unit."""

    def __init__(self, runtime: Runtime, index: int, parameters: Sequence[nn.Parameter]) -> None:
        self._runtime = runtime
        self._index = index
        self._parameters = parameters

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        runtime.settle()
        stream = private.current_stream(runtime.device)
        leases = runtime.engine.fetch_block(self._index, stream, private.in_backward())
        resident: _Resident = {}
        # Autocast's cache would keep a copy of every weight.
        cached_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            for parameter, lease in zip(self._parameters, leases, strict=True):
                values = interop.as_tensor(lease, record_of(parameter).weight.layout)
                bind(parameter, values)
                resident[values.data_ptr()] = parameter
                del values
            with _saving_by_reference(resident):
                result = forward(*args, **kwargs)
            # A returned slice of a weight, such as positions, would keep all of it resident.
            return result.clone() if _aliased_weight(result, resident) is not None else result
        finally:
            torch.set_autocast_cache_enabled(cached_casts)
            result = None
            for parameter, lease in zip(resident.values(), leases, strict=False):
                unbind(parameter)
                if lease.shared():
                    runtime.watch(parameter, lease)
            # A traceback keeps this frame, and must not keep the leases with it.
            leases.clear()
            lease = None  # type: ignore[assignment]


def _aliased_weight(value: Any, resident: _Resident) -> nn.Parameter | None:
    if type(value) not in (torch.Tensor, OffloadedParameter) or value.layout != torch.strided:
        return None
    return resident.get(value.untyped_storage().data_ptr())


class _SavedWeight(NamedTuple):
    parameter: nn.Parameter
    version: tuple[int, int]
    geometry: tuple[torch.Size, tuple[int, ...], int]
    # Unpacked first, so that checkpointing recomputes before this weight takes up room.
    token: Any


def _version_of(parameter: nn.Parameter) -> tuple[int, int]:
    return private.version(parameter), private.version(record_of(parameter).stored)


def _check_unchanged(what: str, unchanged: bool) -> None:
    """Saved-tensor hooks switch off autograd's own check."""
    if not unchanged:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: {what}"
        )


def _pack_activation(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), private.version(tensor)


def _unpack_activation(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = saved
    _check_unchanged(f"a tensor of shape {list(tensor.shape)}", private.version(tensor) == version)
    return tensor


def _saving_by_reference(resident: _Resident) -> AbstractContextManager[Any]:
    """Lets autograd fetch weights again for the backward pass, where it would keep them resident.

    Only the innermost hooks apply, so these pass other tensors on to checkpointing's.
    """
    if not torch.is_grad_enabled():
        return nullcontext()
    enclosing = private.enclosing_saved_tensor_hooks()
    outer_pack, outer_unpack = enclosing or (_pack_activation, _unpack_activation)

    def pack(tensor: torch.Tensor) -> Any:
        parameter = _aliased_weight(tensor, resident)
        if parameter is None or tensor.dtype != parameter.dtype:
            return outer_pack(tensor)
        record_of(parameter).notice_writes(parameter)
        geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        token = outer_pack(_NOTHING) if enclosing else None
        return _SavedWeight(parameter, _version_of(parameter), geometry, token)

    def unpack(saved: Any) -> torch.Tensor:
        if type(saved) is not _SavedWeight:
            return outer_unpack(saved)
        if enclosing:
            outer_unpack(saved.token)
        record = record_of(saved.parameter)
        record.runtime.settle()
        _check_unchanged(record.weight.name, _version_of(saved.parameter) == saved.version)
        return record.weight.lease(Access.READ).as_strided(*saved.geometry)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
