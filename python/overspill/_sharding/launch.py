"""What a launcher has told this process of its part in a job."""

import os
import re
from typing import NamedTuple

from .._native import Error

LOOPBACK = "127.0.0.1"

# The variables for the rank and the count, in the job and then on the machine.
_TORCHRUN = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
_MPI = [
    *(
        tuple(f"{maker}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        for maker in ("OMPI", "MV2")
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
]
# Not SLURM_NTASKS, which the one process of a batch script has too.
_SRUN = "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""


class Launch(NamedTuple):
    """None stands for what the launcher did not say."""

    rank: int | None
    size: int
    local_rank: int | None
    local_size: int | None
    source: str  # What gave the size, for messages.

    @property
    def is_torchruns(self) -> bool:
        return self.source == _TORCHRUN[1]


def find(beyond_torchrun: bool = True) -> Launch:
    """The innermost launcher counts: srun may start mpirun, and either may start torchrun."""
    own = _read(*_TORCHRUN)
    if not beyond_torchrun or (own.rank is not None and (own.size > 1 or own.local_rank == 0)):
        return own
    # A shell from `srun --pty` runs in the first task alone.
    others = _MPI if "SLURM_PTY_PORT" in os.environ else [*_MPI, _SRUN]
    launches = (_read(*names) for names in others if names[1] in os.environ)
    outer = next((launch for launch in launches if launch.rank is not None), own)
    return outer if outer.size >= own.size else own


def first_ranks_host(launch: Launch) -> str:
    if host := os.environ.get("MASTER_ADDR"):
        return host
    if launch.local_size == launch.size:
        return LOOPBACK
    if launch.size == _number(_SRUN[1]) and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        return LOOPBACK if _number("SLURM_STEP_NUM_NODES") == 1 else _first_of(nodes)
    if any(launch.source in names for names in _MPI) and (host := _ask_mpi(launch.size)):
        return host
    raise Error(
        f"{launch.size} were launched, says {launch.source}, but nothing says where rank 0 is. "
        "Set MASTER_ADDR to its machine's address on every rank, or start them with torchrun."
    )


def _ask_mpi(size: int) -> str | None:
    """MPI's variables name no machine, so DeepSpeed asks mpi4py too."""
    try:
        from mpi4py import MPI  # type: ignore[import-not-found]
    except ImportError:
        return None
    everyone = MPI.COMM_WORLD
    return everyone.bcast(MPI.Get_processor_name()) if everyone.Get_size() == size else None


def _first_of(nodes: str) -> str:
    """Of a list in Slurm's short form, such as `gpu[07-09,12],other`."""
    return re.sub(r"\[([0-9]+)[^]]*\]", r"\1", nodes).partition(",")[0]


def _read(rank: str, size: str, local_rank: str, local_size: str) -> Launch:
    return Launch(_number(rank), _number(size) or 1, _number(local_rank), _number(local_size), size)


def _number(variable: str) -> int | None:
    """Scripts write -1 for none."""
    if (text := os.environ.get(variable, "").strip()) in ("", "-1"):
        return None
    if not text.isdecimal():
        raise Error(f"{variable} is {text!r}, but it must be a whole number")
    return int(text)
