"""Saving tensors for the backward pass: in the engine for a checkpoint's inputs, or as they are."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._native import Activation
from .._pool import Handle
from .._torch import private


def check_unchanged(what: str, unchanged: bool) -> None:
    """Saved-tensor hooks switch off autograd's own check."""
    if not unchanged:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: {what}"
        )


def keep(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    kept = tensor.detach()  # For an offloaded parameter, this has a count of its own.
    return kept, private.version(kept)


def take_kept(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    tensor, version = saved
    check_unchanged(f"a tensor of shape {list(tensor.shape)}", private.version(tensor) == version)
    return tensor


def save_early(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Saves it now, as autograd would. Call the result at most once in a backward pass.

    A checkpoint stops recomputing at the last save, so what follows that costs nothing.
    """
    enclosing = private.enclosing_saved_tensor_hooks() if torch.is_grad_enabled() else None
    pack, unpack = enclosing or (keep, take_kept)
    return functools.partial(unpack, pack(tensor))


class _Offloaded:
    def __init__(self, handle: Handle, activation: Activation, tensor: torch.Tensor) -> None:
        self._handle = handle
        self._activation = activation
        self._geometry = tensor.shape, tensor.stride()
        self._original = weakref.ref(tensor)
        # It shares the tensor's count of changes, and none of its memory.
        self._witness, self._version = keep(tensor)
        private.set_data(self._witness, tensor.new_empty(0))

    def is_of(self, tensor: torch.Tensor) -> bool:
        return self._original() is tensor and private.version(tensor) == self._version

    def restore(self) -> torch.Tensor:
        like = self._witness
        unchanged = private.version(like) == self._version
        check_unchanged(f"a tensor of shape {list(self._geometry[0])}", unchanged)
        values = torch.empty_strided(*self._geometry, dtype=like.dtype, device=like.device)
        stream = private.current_stream(like.device)
        self._handle.restore_activation(self._activation, values.data_ptr(), stream)
        return values


def _is_worth_offloading(tensor: torch.Tensor, device: torch.device) -> bool:
    """Masks and the like stay alive in the caller anyway, as does whatever a view is part of."""
    return (
        type(tensor) is torch.Tensor
        and tensor.requires_grad
        and (tensor.layout, tensor.device) == (torch.strided, device)
        and private.is_saving_checkpoint_inputs()
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.nbytes == tensor.untyped_storage().nbytes()
        and private.is_dense(tensor.detach())
    )


def offloading_checkpoint_inputs(handle: Handle, device: torch.device) -> private.SavedTensorHooks:
    # An encoder's output is an input of every decoder layer, and is offloaded once.
    by_identity: weakref.WeakValueDictionary[int, _Offloaded] = weakref.WeakValueDictionary()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def pack(tensor: torch.Tensor) -> Any:
        if not _is_worth_offloading(tensor, device):
            return keep(tensor)
        if (earlier := by_identity.get(id(tensor))) is not None and earlier.is_of(tensor):
            return earlier
        stream = private.current_stream(device)
        activation = handle.offload_activation(tensor.data_ptr(), tensor.nbytes, stream)
        if activation is None:
            return keep(tensor)
        by_identity[id(tensor)] = offloaded = _Offloaded(handle, activation, tensor)
        return offloaded

    def unpack(saved: Any) -> torch.Tensor:
        return saved.restore() if type(saved) is _Offloaded else take_kept(saved)

    return pack, unpack
