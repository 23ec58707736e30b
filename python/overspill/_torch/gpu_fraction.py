"""PyTorch's per-process memory fraction, which counts only PyTorch's own memory."""

import weakref

import torch

# By device: the fraction that the user set, and the lower one that is in force.
_lowered: dict[torch.device, tuple[float, float]] = {}
_set_aside: dict[torch.device, dict[int, int]] = {}  # Bytes, by their owner's id.


def users_fraction(device: torch.device) -> float:
    now: float = torch.cuda.get_per_process_memory_fraction(device)
    given, lowered = _lowered.get(device, (now, now))
    return given if now == lowered else now


def allowance(device: torch.device) -> int:
    """What the user's fraction leaves, beside what PyTorch holds."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    return max(0, int(total * users_fraction(device)) - torch.cuda.memory_reserved(device))


def set_aside(device: torch.device, owner: object, count: int) -> None:
    """While `owner` lives, keeps PyTorch's cache out of so many bytes of the user's fraction."""
    owners = _set_aside.setdefault(device, {})
    if id(owner) not in owners:
        weakref.finalize(owner, _give_back, device, id(owner)).atexit = False
    owners[id(owner)] = count
    _apply(device)


def _give_back(device: torch.device, owner_id: int) -> None:
    del _set_aside[device][owner_id]
    if torch.cuda.is_initialized():  # Not so in a forked child.
        _apply(device)


def _apply(device: torch.device) -> None:
    # With the whole card, PyTorch finds out by itself when that is full.
    if (given := users_fraction(device)) < 1:
        total = torch.cuda.get_device_properties(device).total_memory
        wanted = max(0.0, given - sum(_set_aside[device].values()) / total)
        torch.cuda.set_per_process_memory_fraction(wanted, device)
        _lowered[device] = given, torch.cuda.get_per_process_memory_fraction(device)
