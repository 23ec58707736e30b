"""Conversions between PyTorch's terms and the engine's."""

import os
from collections.abc import Sequence
from typing import Literal

import torch

from .. import _native
from .._native import BudgetError, DType, Error
from . import gpu_fraction
from .devices import CPU as CPU
from .devices import DeviceLike as DeviceLike
from .devices import resolve_device as resolve_device
from .lenders import note_engines_memory

Size = int | float | str
Folders = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
Choice = bool | Literal["auto"]

DTYPES = {
    torch.float32: DType.FLOAT32,
    torch.bfloat16: DType.BFLOAT16,
    torch.float16: DType.FLOAT16,
}
MOMENTS_DTYPES = {
    torch.float32: DType.FLOAT32,
    torch.bfloat16: DType.BFLOAT16,
    torch.int8: DType.BYTE,
}
# CUDA sends a copy of up to 64 KiB with the stream's commands. A larger one needs the copy engine.
_INLINE_BYTES = 32 << 10


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def resolve_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """None stands for the checkpoint's."""
    if dtype is None or dtype == "auto":
        return None
    name = str(dtype).lower().removeprefix("torch.")
    for known in DTYPES:
        full = dtype_name(known)
        if name in (full, full.replace("bfloat", "bf").replace("float", "fp")):
            return known
    raise Error(f"dtype is '{dtype}'. Use float32, bfloat16 or float16.")


def limit(name: str, size: Size | None) -> int | None:
    if size is None or (isinstance(size, str) and size.strip().lower() == "auto"):
        return None
    try:
        return _native.parse_bytes(str(size))
    except BudgetError as error:
        raise BudgetError(f"{name}: {error}") from None


def model_options(offload_activations: Choice = "auto") -> _native.ModelOptions:
    options = _native.ModelOptions()
    if isinstance(offload_activations, bool):
        always, never = _native.Offloading.ALWAYS, _native.Offloading.NEVER
        options.activations = always if offload_activations else never
    elif offload_activations != "auto":
        raise Error(f'offload_activations is {offload_activations!r}. Use True, False or "auto".')
    return options


def budgets(gpu: Size | None, ram: Size | None, disk: Folders) -> _native.Budgets:
    if disk is None or disk == "auto":
        disk = []
    folders = [disk] if isinstance(disk, str | os.PathLike) else disk
    return _native.Budgets(
        limit("gpu", gpu),
        limit("ram", ram),
        [os.path.abspath(os.path.expanduser(folder)) for folder in folders],
    )


def pool_options(device: torch.device, given: _native.Budgets) -> _native.PoolOptions:
    options = _native.PoolOptions()
    options.budgets = given
    if device.type == "cuda":
        options.gpu, options.gpu_allowance_bytes = device.index, gpu_fraction.allowance(device)
    return options


def supply(device: torch.device) -> _native.Supply:
    if device.type == "cpu":
        _native.release_freed_memory()
        return _native.host_memory()
    allowed = gpu_fraction.allowance(device)
    free, total = torch.cuda.mem_get_info(device)
    return _native.Supply(total, min(free, allowed))


def tier_of(tensor: torch.Tensor) -> _native.Tier:
    return _native.Tier.GPU if tensor.is_cuda else _native.Tier.RAM


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A vector's copy on `device`, which does not queue behind the weights that are arriving."""
    if device.type == "cpu" or values.nbytes <= _INLINE_BYTES:
        return values.to(device, non_blocking=True)
    copy, step = torch.empty_like(values, device=device), _INLINE_BYTES // values.itemsize
    for to, piece in zip(copy.split(step), values.split(step), strict=True):
        to.copy_(piece, non_blocking=True)
    return copy


def address_of(tensor: torch.Tensor) -> _native.Address:
    return _native.Address(tensor.data_ptr(), tier_of(tensor))


def layout_of(like: torch.Tensor, device: torch.device) -> _native.Layout:
    gpu = device.index if device.type == "cuda" else None
    return _native.Layout(DTYPES[like.dtype], like.shape, like.stride(), gpu)


def as_tensor(memory: _native.Memory, layout: _native.Layout) -> torch.Tensor:
    """A tensor that keeps `memory` alive for as long as it or any view of it lives."""
    tensor = torch.from_dlpack(memory.dlpack(layout))
    note_engines_memory(tensor)
    return tensor


def as_host_tensor(memory: _native.Memory, like: torch.Tensor) -> torch.Tensor:
    """As `as_tensor`, for a snapshot, which may also hold 16-bit integers."""
    carrier = like.view(torch.bfloat16) if like.dtype == torch.int16 else like
    return as_tensor(memory, layout_of(carrier, CPU)).view(like.dtype)


def conform(values: torch.Tensor, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`values` as a plain tensor on `device`, with the dtype and memory order of `like`."""
    values = values.detach() if type(values) is torch.nn.Parameter else values
    if (
        type(values) is torch.Tensor
        and values.layout == torch.strided
        and (values.shape, values.stride()) == (like.shape, like.stride())
        and (values.dtype, values.device) == (like.dtype, device)
        and not values.is_neg()
    ):
        return values
    copy = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    return copy.copy_(values.detach().to_dense())
