"""How ranks find each other, wait for each other, and end."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch

import overspill
import rank_starts
from deepspeed_support import own_process_group  # noqa: F401
from overspill import deepspeed
from overspill._sharding import collective, launch, leaving

pytestmark = pytest.mark.usefixtures("own_process_group")

DIED = "another rank has died or stopped answering"
ENDINGS = {
    "frozen_in_a_save": ([None, 1], DIED),
    "killed_in_a_save": ([3, 1], DIED),
    "error_with_a_collective_under_way": ([1, 1], "by peer"),
    "interrupt_of_one_rank_that_leaves": ([3, 1], "by peer"),
    "no_such_interface": ([1, 1], "with gloo. Every rank must come to this point, and GLOO_SOCKET"),
}


def test_jobs_of_two_ranks(tmp_path):
    """One test, so that the imports are made once."""
    own = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, rank_starts.__file__]
    subprocess.run(command, cwd=tmp_path, env=os.environ | own, check=True)
    statuses = json.loads((tmp_path / "statuses").read_text())
    for name in rank_starts.JOBS:
        first, second = ((tmp_path / f"{name}.{rank}.log").read_text() for rank in range(2))
        expected, message = ENDINGS.get(name, ([0, 0], ""))
        assert statuses[name] == expected and message in second, f"{name}\n{first}\n{second}"
        assert (DIED in second) == (message == DIED), name
    assert not (tmp_path / "store").exists(), "the next job could not use this file"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_NTASKS=8 SLURM_LOCALID=1 "
OPEN_MPI = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 "


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", (None, 1, None)),
        (SRUN, (5, 8, 1)),
        (SRUN + "WORLD_SIZE=8 LOCAL_RANK=-1", (5, 8, 1)),
        (SRUN + OPEN_MPI, (2, 4, 0)),
        (OPEN_MPI + "RANK=0 WORLD_SIZE=1", (2, 4, 0)),
        (SRUN + OPEN_MPI + "RANK=9 WORLD_SIZE=16 LOCAL_RANK=3", (9, 16, 3)),
        (SRUN + "RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", (0, 1, 0)),
        (SRUN + "SLURM_PTY_PORT=1", (None, 1, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (None, 1, None)),
        ("PMI_RANK=1 PMI_SIZE=3 MPI_LOCALRANKID=1", (1, 3, 1)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=3", (1, 3, None)),
    ],
)
def test_the_innermost_launcher_counts(text, expected):
    os.environ.update(variables(text))
    assert launch.find()[:3] == expected


def test_where_the_first_rank_is(monkeypatch):
    os.environ.update(variables(SRUN))
    for nodes, first in [("gpu[07-09,12],b", "gpu07"), ("a,b[1-2]", "a"), ("r[1,3]n[2-4]", "r1n2")]:
        os.environ["SLURM_STEP_NODELIST"] = nodes
        assert launch.first_ranks_host(launch.find()) == first
    os.environ.update(variables(OPEN_MPI))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(overspill.Error, match=r"4 were launched, says OMPI.*Set MASTER_ADDR"):
        deepspeed.init_distributed()
    world = types.SimpleNamespace(Get_size=lambda: 4, bcast=lambda _: "first")
    mpi = types.SimpleNamespace(COMM_WORLD=world, Get_processor_name=lambda: "own")
    monkeypatch.setitem(sys.modules, "mpi4py", types.SimpleNamespace(MPI=mpi))
    assert launch.first_ranks_host(launch.find()) == "first"


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("", {"world_size": 2}, "has no rank"),
        ("", {"world_size": 2, "rank": 2}, "has the rank 2"),
        ("", {"rank": 1}, "no world_size"),
        ("", {"init_method": "file:///nowhere"}, "no world_size"),
        ("", {"timeout": 60}, "timedelta"),
        ("", {"init_method": "pigeon://", "rank": 0, "world_size": 2}, "cannot join.*pigeon"),
        ("WORLD_SIZE=two", {}, "WORLD_SIZE is 'two'"),
        (SRUN, {"dist_init_required": False}, "8 were launched.*dist_init_required is False"),
    ],
)
def test_processes_never_become_separate_jobs_in_silence(text, arguments, message):
    os.environ.update(variables(text))
    with pytest.raises(overspill.Error, match=message):
        deepspeed.init_distributed(**arguments)


def test_a_script_may_keep_them_separate():
    os.environ.update(variables(SRUN + "DEEPSPEED_TIMEOUT=7"))
    deepspeed.init_distributed(auto_mpi_discovery=False)
    assert torch.distributed.get_world_size() == 1
    assert overspill._torch.private.process_group_timeout().total_seconds() == 7 * 60
    with pytest.raises(overspill.Error, match="a process group of 1 exists already"):
        deepspeed.init_distributed(rank=0, world_size=2)


def test_an_error_of_this_rank_is_not_blamed_on_another(monkeypatch):
    monkeypatch.setattr(leaving, "_has_failed", False)
    with pytest.raises(overspill.Error, match=r"^this rank cannot.*no CUDA"), collective.talking():
        raise RuntimeError("NCCL error: no CUDA-capable device is detected")
