"""Weights that their files describe as encoded, as tensors for `from_pretrained`."""

import functools

import torch
from torch import nn

from ..._files.encoded import FLOAT_ENCODINGS, Encoded, mark
from ..._files.model.entry import FileEntry
from ..._files.origin import Range
from ..._native import DType
from .deferred import DeferredTensor, read_entry


def deferred_tensors(weights: dict[str, Encoded]) -> dict[str, DeferredTensor]:
    is_quantized = any(weight.is_quantized for weight in weights.values())
    return {name: _deferred(weight, is_quantized) for name, weight in weights.items()}


def mark_encoded(skeleton: nn.Module, weights: dict[str, Encoded]) -> None:
    is_quantized = any(weight.is_quantized for weight in weights.values())
    # A model with no head has names without it.
    prefix = getattr(skeleton, "base_model_prefix", "")
    for name, parameter in skeleton.named_parameters():
        weight = weights.get(name) or weights.get(f"{prefix}.{name}")
        if weight and weight.shape == parameter.shape and _may_stay(weight, is_quantized):
            float_bytes = None if _must_stay(weight, is_quantized) else parameter.nbytes
            mark(parameter, weight.unless_as_floats(float_bytes))


def _must_stay(weight: Encoded, is_model_quantized: bool) -> bool:
    """A model that is all floats can be trained, so its woven rows are read one by one."""
    is_woven = 1 not in weight.weave
    return weight.is_quantized or weight.is_transposed or (is_woven and is_model_quantized)


def _may_stay(weight: Encoded, is_model_quantized: bool) -> bool:
    """A quantized model's 16-bit matrices are not widened, if it computes in fp32."""
    return _must_stay(weight, is_model_quantized) or (is_model_quantized and len(weight.shape) > 1)


def _deferred(weight: Encoded, is_model_quantized: bool) -> DeferredTensor:
    like = torch.empty(weight.shape, dtype=torch.float32, device="meta")
    compute = functools.partial(_decoded, weight)
    if _must_stay(weight, is_model_quantized):
        return DeferredTensor(like, compute, encoded=weight)
    ranges = _ranges(weight)
    if len(dtypes := {part.dtype for part in ranges}) == 1:
        like = like.to(dtype := dtypes.pop())
        compute = functools.partial(_decoded, weight, dtype)
    encoded = weight if _may_stay(weight, is_model_quantized) else None
    return DeferredTensor(like, compute, ranges, encoded=encoded)


def _ranges(weight: Encoded) -> list[Range]:
    """Of floats, in the parameter's order."""
    dtypes = [FLOAT_ENCODINGS[band.encoding] for band in weight.bands]
    runs = [
        Range(*plane, size // (dtype := dtypes[index % len(dtypes)]).itemsize, dtype)
        for index, (plane, size) in enumerate(weight.runs())
    ]
    if 1 in weight.weave:
        return runs
    rows = [
        run._replace(
            offset_bytes=run.offset_bytes + at * run.dtype.itemsize, elements=weight.columns
        )
        for run in runs
        for at in range(0, run.elements, weight.columns)
    ]
    order = torch.arange(len(rows), device="cpu").view(-1, *weight.weave).mT
    return [rows[index] for index in order.flatten().tolist()]


def _decoded(weight: Encoded, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    entries = (FileEntry(*plane, (size,), torch.uint8) for plane, size in weight.runs())
    stack = torch.cat([read_entry(entry) for entry in entries])
    values = torch.empty(
        (weight.matrices, weight.rows, weight.columns), dtype=torch.float32, device="cpu"
    )
    rows = weight.matrices * weight.rows
    weight.form.decode_in_ram(stack.data_ptr(), 0, rows, values.data_ptr(), DType.FLOAT32)
    return (values.mT if weight.is_transposed else values).to(dtype).contiguous().view(weight.shape)
