"""8-bit moments. Scripts see their values, as bf16, and a checkpoint holds their codes."""

import torch

from .. import _native
from .._native import LEAST_BYTE_MOMENTS, MOMENT_GROUP, Field


def moments_dtype_for(weight: torch.Tensor, wanted: torch.dtype) -> torch.dtype:
    is_small = weight.numel() < LEAST_BYTE_MOMENTS
    return torch.bfloat16 if wanted == torch.int8 and is_small else wanted


def like_codes(elements: int) -> torch.Tensor:
    """A meta tensor with a row for each group: its codes, and then its exponent."""
    groups = -(-elements // MOMENT_GROUP)
    return torch.empty(groups, MOMENT_GROUP + 1, dtype=torch.uint8, device="meta")


def encode(field: Field, values: torch.Tensor) -> torch.Tensor:
    """`values` are dense bf16, and are taken in their order in memory."""
    values, count = values.cpu(), values.numel()
    codes = torch.empty_like(like_codes(count), device="cpu")
    _native.encode_moment(field, values.data_ptr(), count, codes.data_ptr())
    return codes


def decode(field: Field, codes: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`codes` are on the CPU, in the form that `like_codes` gives for `like`."""
    values = torch.empty_like(like, dtype=torch.bfloat16, device="cpu")
    _native.decode_moment(field, codes.data_ptr(), values.numel(), values.data_ptr())
    return values
