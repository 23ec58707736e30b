"""`deepspeed.init_distributed`."""

import datetime
import os

from torch import distributed

from .._native import Error
from .._sharding.order import rank_count
from .._sharding.start import Wishes, join_ranks
from .._torch.interop import DeviceLike


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Joins the processes that the arguments name, or that torchrun, mpirun or srun has started.

    With no others, it makes a group of this one for the script's use. The arguments are those of
    `deepspeed.init_distributed`. It logs nothing, whatever `verbose` is.
    """
    wishes = Wishes(
        backend=dist_backend,
        init_method=init_method,
        timeout=timeout,
        port=distributed_port,
        rank=None if rank == -1 else rank,
        size=None if world_size == -1 else world_size,
        beyond_torchrun=auto_mpi_discovery,
    )
    ensure_group(wishes, dist_init_required)


def ensure_group(wishes: Wishes, may_make_it: bool | None, device: DeviceLike = None) -> None:
    if count := rank_count():
        if wishes.size not in (None, count):
            raise Error(
                f"world_size is {wishes.size}, but a process group of {count} exists already"
            )
        if count > 1:
            join_ranks(device)
        return
    launch, wishes = wishes.launch(), wishes._replace(timeout=_timeout(wishes.timeout))
    is_alone = launch.size == 1 and not launch.rank
    if may_make_it is False:
        if not is_alone:
            raise Error(
                f"{launch.size} were launched, says {launch.source}, but there is no process group "
                "and dist_init_required is False. Leave it out, or make the group first."
            )
    elif not is_alone:
        join_ranks(device, wishes)
    elif distributed.is_available():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # There is nobody else to listen for.
        distributed.init_process_group("gloo", None, wishes.timeout, 1, 0, distributed.HashStore())


def _timeout(given: datetime.timedelta | None) -> datetime.timedelta | None:
    if given is not None and not isinstance(given, datetime.timedelta):
        raise Error(f"timeout is {given!r}, but it must be a datetime.timedelta")
    if given is not None or not (minutes := os.environ.get("DEEPSPEED_TIMEOUT", "").strip()):
        return given
    if not minutes.isdecimal():
        raise Error(f"DEEPSPEED_TIMEOUT is {minutes!r}, but it must be a whole number of minutes")
    return datetime.timedelta(minutes=int(minutes))
