"""Which GPU a rank computes on."""

import os

import torch
from torch import distributed

from .._native import Error
from .._torch import interop
from . import launch
from .order import current, join
from .world import World


def is_left_to_us(device: interop.DeviceLike) -> bool:
    return device is None or str(device) in ("auto", "cuda")


def device_of_rank(device: interop.DeviceLike) -> torch.device:
    """`resolve_device`, for a model that is sharded if there are ranks. Then it is a collective.

    Every process starts with the first GPU as its current one. If none on a machine has chosen
    another, each makes current the GPU that its group is bound to, or else its local rank's.
    """
    chosen = interop.resolve_device(device)
    if (order := join()) is None:
        return chosen
    world = order.world
    with order.unbroken:
        order.meet("the choice of a device")
        indices = world.collect_on_machine(chosen.index)
        if chosen.type == "cuda" and is_left_to_us(device) and not any(indices):
            bound = getattr(distributed.group.WORLD, "bound_device_id", None)
            chosen = bound or torch.device("cuda", local_rank() % torch.cuda.device_count())
            torch.cuda.set_device(chosen)
        if world.has_nccl:
            _refuse_shared_gpus(world, chosen)
    return chosen


def local_rank() -> int:
    """LOCAL_RANK, or else this rank's position among those on its machine."""
    if (given := launch.find(beyond_torchrun=False).local_rank) is not None:
        return given
    return order.world.rank_on_machine if (order := current()) else 0


def _refuse_shared_gpus(world: World, device: torch.device) -> None:
    """NCCL would fail at its first collective. It takes ranks with other host IDs for remote."""
    card = device.type == "cuda" and str(torch.cuda.get_device_properties(device).uuid)
    cards = world.collect(card and (card, os.environ.get("NCCL_HOSTID")))
    for rank, each in enumerate(cards):
        if each and (first := cards.index(each)) < rank:
            raise Error(
                f"with NCCL each rank needs a GPU of its own, but ranks {first} and {rank} have "
                "the same one. Start no more ranks on a machine than it has GPUs, as with "
                "--nproc-per-node, and leave the device as cuda."
            )
