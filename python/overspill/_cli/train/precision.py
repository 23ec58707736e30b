"""Choosing the dtype to train in."""

import torch


def choose_dtype(
    asked: torch.dtype | None, stored: torch.dtype, fast_bf16: bool
) -> tuple[torch.dtype, str]:
    """The dtype, and a note for the user if it is not what they might expect."""
    slow = "This processor has no native bf16, and PyTorch is many times slower in 16 bits on it"
    if asked is not None:
        return (
            asked,
            f"{slow}; consider --dtype float32."
            if asked == torch.bfloat16 and not fast_bf16
            else "",
        )
    if stored not in (torch.bfloat16, torch.float16):
        return torch.float32, ""
    if not fast_bf16:
        return torch.float32, f"{slow}, so this run computes in fp32 (float32)."
    if stored == torch.float16:
        return (
            torch.bfloat16,
            "The model is fp16, whose gradients underflow, so this run is in bf16.",
        )
    return stored, ""
