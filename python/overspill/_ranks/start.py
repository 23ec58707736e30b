"""Making the process group, for the callers that have no script of the user's to do so."""

import atexit
import os

import torch
from torch import distributed

from .. import _interop as interop
from .._native import Error
from .order import join, rank_count


def launched_count() -> int:
    return rank_count() or int(os.environ.get("WORLD_SIZE", 1))


def join_ranks(device: interop.DeviceLike) -> torch.device:
    """Makes the group from torchrun's variables, unless it exists. Returns this rank's device."""
    chosen = interop.resolve_device(device) if rank_count() else _start_process_group(device)
    join()
    return chosen


def _start_process_group(device: interop.DeviceLike) -> torch.device:
    chosen = interop.resolve_device(device)
    if chosen.type == "cuda":
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if device not in (None, "auto", "cuda"):
            raise Error(f"device is '{device}', but each rank takes a GPU of its own. Use cuda.")
        if local_rank >= gpus:
            raise Error(
                f"each rank needs a GPU of its own, and this machine has {gpus}. Lower "
                "--nproc-per-node."
            )
        chosen = torch.device("cuda", local_rank)
        torch.cuda.set_device(chosen)
    try:
        distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    except (ValueError, RuntimeError) as error:
        raise Error(
            f"{launched_count()} were launched, says WORLD_SIZE, but this process "
            f"cannot join the others. Start them with torchrun. torch.distributed says: {error}"
        ) from error
    atexit.register(_stop_process_group)
    return chosen


def _stop_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
