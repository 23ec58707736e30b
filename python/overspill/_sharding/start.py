"""Making the process group, for the callers that have no script of the user's to do so."""

import datetime
import os
from typing import NamedTuple
from urllib.parse import parse_qs, urlparse

import torch
from torch import distributed

from .._native import Error
from .._torch import interop
from . import launch as launching
from . import leaving
from .devices import device_of_rank, is_left_to_us
from .launch import Launch
from .order import join, rank_count

_DEFAULT_PORT = 29500


class Wishes(NamedTuple):
    """What a script asks of the group. The launcher decides whatever is None."""

    backend: str | None = None
    init_method: str | None = None
    timeout: datetime.timedelta | None = None
    port: int | None = None
    rank: int | None = None
    size: int | None = None
    beyond_torchrun: bool = True

    def launch(self) -> Launch:
        found = launching.find(self.beyond_torchrun)
        query = parse_qs(urlparse(self.init_method or "").query)
        rank, size = (
            int(query[name][0]) if name in query else given
            for name, given in (("rank", self.rank), ("world_size", self.size))
        )
        rank = found.rank if rank is None else rank
        if size is not None and size != found.size:
            # The script has started them itself, so on this machine unless it says otherwise.
            local_rank = launching.find(beyond_torchrun=False).local_rank
            return Launch(rank, size, local_rank, size, "the argument world_size")
        if size is None and found.size == 1 and found.rank is None and self._expects_others:
            raise Error("a process was given a rank or an init_method, but no world_size. Pass it.")
        return found._replace(rank=rank)

    @property
    def _expects_others(self) -> bool:
        return self.rank is not None or self.init_method not in (None, "env://")


def launched_count() -> int:
    return rank_count() or launching.find().size


def join_ranks(device: interop.DeviceLike, wishes: Wishes | None = None) -> torch.device:
    """Makes the group, unless it exists. Returns this rank's device."""
    if not rank_count():
        on_gpu = interop.resolve_device(device).type == "cuda"
        if on_gpu and not is_left_to_us(device):
            raise Error(f"device is '{device}', but each rank takes a GPU of its own. Use cuda.")
        _start_process_group(wishes or Wishes(), on_gpu)
    return device_of_rank(device)


def _start_process_group(wishes: Wishes, on_gpu: bool) -> None:
    launch = wishes.launch()
    launched = f"{launch.size} were launched, says {launch.source}, but"
    if launch.rank is None or not 0 <= launch.rank < launch.size:
        problem = "has no rank" if launch.rank is None else f"has the rank {launch.rank}"
        raise Error(f"{launched} this process {problem}. Start them with torchrun.")
    # Scripts name NCCL whatever the machine, and it moves nothing between CPUs.
    backend = (wishes.backend or "nccl").lower()
    backend = "gloo" if backend == "nccl" and not on_gpu else backend
    # Scripts and accelerate read torchrun's variables afterwards.
    variables = {"RANK": str(launch.rank), "WORLD_SIZE": str(launch.size)}
    os.environ.pop("LOCAL_RANK", None)
    if launch.local_rank is not None:  # PyTorch 2.16 binds an NCCL group to that GPU.
        variables["LOCAL_RANK"] = str(launch.local_rank)
    url = address = (wishes.init_method or "env://").partition("?")[0]
    if url == "env://":
        host, port = launching.first_ranks_host(launch), _port(wishes, launch)
        variables |= {"MASTER_ADDR": host, "MASTER_PORT": port}
        address = f"{host}:{port}"
    os.environ.update(variables)
    try:
        distributed.init_process_group(backend, url, wishes.timeout, launch.size, launch.rank)
    except (ValueError, RuntimeError, AssertionError) as error:
        raise Error(
            f"{launched} rank {launch.rank} cannot join the others at {address} with {backend}. "
            f"torch.distributed says: {error}"
        ) from error
    leaving.adopt_default_group()
    if launch.local_rank is None and (order := join()) is not None:
        os.environ["LOCAL_RANK"] = str(order.world.rank_on_machine)


def _port(wishes: Wishes, launch: Launch) -> str:
    """torchrun listens on its own, whatever the script asks for."""
    asked, inherited = wishes.port and str(wishes.port), os.environ.get("MASTER_PORT")
    first, second = (inherited, asked) if launch.is_torchruns else (asked, inherited)
    return first or second or str(_DEFAULT_PORT)
