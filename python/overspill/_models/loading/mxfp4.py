"""gpt-oss as it ships: each stack of experts is a tensor of MXFP4 codes and one of their scales."""

from torch import nn

from ..._files.encoded import Band, Encoded, Plane
from ..._files.model.entry import FileEntry
from ..._native import FormatError
from .deferred import DeferredTensor
from .encoded import is_one_run, missing_tensor, plane_of, with_floats

_ENCODING = "MXFP4_PAIRS"
_GROUP_VALUES, _GROUP_BYTES = 32, 16
_STACKS = ("experts.gate_up_proj", "experts.down_proj")


def mxfp4_tensors(entries: dict[str, FileEntry]) -> dict[str, DeferredTensor]:
    """Under the names of the model's parameters."""
    weights, others = {}, {}
    for name, entry in entries.items():
        stack, _, part = name.rpartition("_")
        if stack.endswith(_STACKS) and part in ("blocks", "scales"):
            weights[stack] = _stack_in(entries, stack)
        else:
            others[name] = entry
    return with_floats(weights, others)


def mxfp4_weights(skeleton: nn.Module) -> dict[str, Encoded]:
    """As far as a config tells, which is without their places."""
    weights = {}
    for name, parameter in skeleton.named_parameters():
        if name.endswith(_STACKS):
            experts, columns, rows = parameter.shape
            if columns % _GROUP_VALUES:
                raise FormatError(
                    f"{name} has {columns} inputs by its config, and MXFP4 needs a multiple of "
                    f"{_GROUP_VALUES}"
                )
            weights[name] = _stack(experts, rows, columns, ())
    return weights


def _stack(experts: int, rows: int, columns: int, planes: tuple[Plane, ...]) -> Encoded:
    band = Band(_ENCODING, rows, planes)
    return Encoded((experts, columns, rows), (band,), columns, is_transposed=True)


def _stack_in(entries: dict[str, FileEntry], name: str) -> Encoded:
    codes, scales = (_bytes_in(entries, f"{name}_{part}") for part in ("blocks", "scales"))
    if name in entries:
        raise FormatError(f"{codes.path} has {name} both in MXFP4 and as it is")
    if len(scales.shape) != 3 or codes.shape != (*scales.shape, _GROUP_BYTES):
        raise FormatError(
            f"{name}_blocks in {codes.path} has shape {list(codes.shape)}, and {name}_scales has "
            f"{list(scales.shape)}. MXFP4 needs [experts, rows, groups, {_GROUP_BYTES}], and the "
            "first three of those."
        )
    experts, rows, groups = scales.shape
    return _stack(experts, rows, groups * _GROUP_VALUES, (plane_of(codes), plane_of(scales)))


def _bytes_in(entries: dict[str, FileEntry], name: str) -> FileEntry:
    if (entry := entries.get(name)) is None:
        raise missing_tensor(name)
    if entry.dtype.itemsize != 1 or not is_one_run(entry):
        raise FormatError(
            f"{name} in {entry.path} is {entry.dtype} of shape {list(entry.shape)}, and MXFP4 "
            "needs contiguous bytes"
        )
    return entry
