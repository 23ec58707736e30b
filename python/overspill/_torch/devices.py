"""Choosing where to compute, and naming a card that cannot be used."""

import os
import warnings

import torch

from .._native import Error, describe_card

DeviceLike = str | int | torch.device | None
CPU = torch.device("cpu")


def resolve_device(device: DeviceLike) -> torch.device:
    """The device to compute on, with an index if it is a GPU."""
    if device is None or device == "auto":
        device = "cuda" if _has_cuda() else "cpu"
        if device == "cpu" and (trouble := _unusable_card()):
            warnings.warn(
                f"Computing on the CPU, which is much slower. {trouble} If the CPU is what you "
                "want, set device to cpu.",
                stacklevel=1,
            )
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise Error(f"overspill cannot compute on '{device}'. Set device to cuda or cpu.")
    if chosen.type == "cpu":
        return CPU
    if not _has_cuda() and (trouble := _unusable_card()):
        raise Error(f"device is '{device}'. {trouble} Or set device to cpu.")
    if not _has_cuda() or (chosen.index or 0) >= torch.cuda.device_count():
        raise Error(f"device is '{device}', but PyTorch finds no such GPU. Set device to cpu.")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


def _has_cuda() -> bool:
    """PyTorch for ROCm calls its cards cuda too."""
    return torch.cuda.is_available() and not torch.version.hip


def _unusable_card() -> str | None:
    """Sentences on a card that is there, and why it is of no use. Call it if there is no CUDA."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    only_nvidia = "and overspill runs only on NVIDIA's cards."
    if torch.version.hip and torch.cuda.is_available():
        return f"PyTorch runs the {torch.cuda.get_device_name()} through ROCm, {only_nvidia}"
    if torch.xpu.is_available():
        return f"PyTorch runs the {torch.xpu.get_device_name()} as an xpu, {only_nvidia}"
    # PyTorch counts cards without starting CUDA, and so counts those that it cannot use.
    card = describe_card() or ("an NVIDIA card" if torch.cuda.device_count() else None)
    if card is None or card == "an AMD card":
        return card and f"This machine has {card}, {only_nvidia}"
    if torch.version.cuda is None:
        return f"This PyTorch was built without CUDA, so it cannot use {card}. Install one with it."
    return (
        f"This PyTorch was built for CUDA {torch.version.cuda}, and cannot use {card}. CUDA 13 "
        "needs driver 580 or later: update the driver, or install a PyTorch for the CUDA that it "
        "runs."
    )
