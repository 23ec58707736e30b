"""Choosing the dtype to train in."""

import torch


def choose_dtype(
    asked: torch.dtype | None, stored: torch.dtype | None, fast_bf16: bool, on_gpu: bool
) -> tuple[torch.dtype, str]:
    """The dtype, and a note for the user if it is not what they might expect."""
    slow = f"This {'GPU' if on_gpu else 'processor'} has no native bf16"
    if asked is not None:
        better = "float16" if on_gpu else "float32"
        is_slow = asked == torch.bfloat16 and not fast_bf16
        return asked, f"{slow}, so this will be slow. Consider --dtype {better}." * is_slow
    if stored not in (torch.bfloat16, torch.float16):
        return torch.float32, ""
    if not fast_bf16 and on_gpu:
        return torch.float16, f"{slow}, so this run computes in fp16 (float16), with loss scaling."
    if not fast_bf16:
        return torch.float32, f"{slow}, so this run computes in fp32 (float32), which is faster."
    if stored == torch.float16:
        note = "The model is fp16, whose gradients underflow, so this run is in bf16."
        return torch.bfloat16, note
    return torch.bfloat16, ""
