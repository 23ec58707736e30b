"""The jobs of test_ranks_starts.py, each of two processes that start and end as scripts do.

Run as a script, it forks them one job after another, and notes in `statuses` how they ended.
"""

import contextlib
import datetime
import functools
import gc
import itertools
import json
import os
import random
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed

import overspill
import rank_jobs as jobs
from overspill import deepspeed
from overspill._sharding import leaving
from overspill._sharding.devices import device_of_rank
from support import assert_same_weights, mlp

TIMEOUT = datetime.timedelta(seconds=3)
CONFIG = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2}
JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def set_variables(**variables):
    os.environ.update({name: str(value) for name, value in variables.items()})


def as_torchrun(rank, port):
    set_variables(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=port
    )


def assert_one_job(rank, **arguments):
    engine, *_ = deepspeed.initialize(model=jobs.odd_sizes(), config=CONFIG, **arguments)
    assert (engine.global_rank, engine.local_rank, engine.world_size) == (rank, rank, 2)
    assert (engine.gradient_accumulation_steps(), os.environ["LOCAL_RANK"]) == (1, str(rank))
    total = torch.tensor(1.0 + rank)
    deepspeed.comm.all_reduce(total, op=deepspeed.comm.ReduceOp.AVG, prof=True)
    assert (total, deepspeed.comm.get_local_rank()) == (1.5, rank)


@job
def tcp_address(rank, port):
    deepspeed.init_distributed(
        "nccl", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2
    )
    assert_one_job(rank)


@job
def shared_file(rank, port):
    deepspeed.init_distributed(init_method=f"file://{Path.cwd()}/store?rank={rank}&world_size=2")
    assert_one_job(rank)


@job
def only_a_port(rank, port):
    deepspeed.init_distributed("gloo", True, port, rank=rank, world_size=2)
    assert_one_job(rank)


@job
def mpirun(rank, port):
    own = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank, "LOCAL_SIZE": 2}
    set_variables(**{f"OMPI_COMM_WORLD_{name}": value for name, value in own.items()})
    stock = distributed.init_process_group

    def making_the_group(*args):
        assert os.environ["LOCAL_RANK"] == str(rank), "NCCL would take another GPU"
        stock(*args)

    with mock.patch.object(distributed, "init_process_group", making_the_group):
        assert_one_job(rank, distributed_port=port)
    assert os.environ["MASTER_PORT"] == str(port)


@job
def srun(rank, port):
    set_variables(SLURM_PROCID=rank, SLURM_STEP_NUM_TASKS=2, SLURM_STEP_NUM_NODES=1)
    set_variables(SLURM_STEP_NODELIST="localhost", MASTER_PORT=port)
    assert_one_job(rank)


@job
def gpus_in_the_scripts_group(rank, port):
    distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)

    offload = functools.partial(overspill.offload, jobs.odd_sizes())
    load = functools.partial(overspill.load, ".")

    def stop_once_chosen(device):
        raise EOFError(device_of_rank(device))

    def chosen(device, visible=2, current=0, call=offload):
        state = {"current": current}
        with (
            mock.patch.multiple(
                torch.cuda,
                is_available=lambda: True,
                device_count=lambda: visible,
                current_device=lambda: state["current"],
                set_device=lambda device: state.update(current=device.index),
            ),
            mock.patch.object(torch.version, "cuda", "13.0"),
            mock.patch("overspill._models.offload.device_of_rank", stop_once_chosen),
            mock.patch("overspill._models.loading.load.device_of_rank", stop_once_chosen),
            pytest.raises(EOFError) as stopped,
        ):
            call(device=device)
        return stopped.value.args[0].index, state["current"]

    assert chosen(None) == chosen("cuda") == chosen(None, call=load) == (rank, rank)
    assert chosen(None, current=1 - rank) == (1 - rank, 1 - rank)
    assert chosen(None, visible=1) == chosen("cuda:0") == (0, 0)
    distributed.group.WORLD.bound_device_id = torch.device("cuda", 1 - rank)
    assert chosen(None) == (1 - rank, 1 - rank)


def start_sharded(rank, port, **arguments):
    as_torchrun(rank, port)
    deepspeed.init_distributed(**arguments)
    return jobs.pair(mlp(width=7, layers=3))


class Slow(torch.nn.Module):
    def get_extra_state(self):
        time.sleep(1.5 * TIMEOUT.total_seconds())

    def set_extra_state(self, state):
        pass


@job
def long_save(rank, port):
    plain, sharded = start_sharded(rank, port, timeout=TIMEOUT)
    overspill.save("long", torch.nn.Sequential(sharded, Slow()))
    jobs.assert_trains_alike(plain, sharded, data=jobs.points, loss=jobs.squared)


@job
def frozen_in_a_save(rank, port):
    start_sharded(rank, port, timeout=TIMEOUT)
    with overspill.gathered():
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)


@job
def killed_in_a_save(rank, port):
    start_sharded(rank, port)
    with overspill.gathered():
        if rank == 0:
            os._exit(3)


@job
def error_with_a_collective_under_way(rank, port):
    """Rank 1 leaves only once rank 0 has."""
    start_sharded(rank, port)
    if rank == 0:
        distributed.all_reduce(torch.ones(1), async_op=True)
        raise KeyError("of the script")
    distributed.recv(torch.ones(1), 0)


@job
def interrupt_of_one_rank_that_leaves(rank, port):
    start_sharded(rank, port)
    leaving._COLLECTIVE_WAIT_SECONDS = 0.1
    if rank == 0:
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        sys.exit(3)
    distributed.recv(torch.ones(1), 0)


@job
def no_such_interface(rank, port):
    as_torchrun(rank, port)
    distributed.init_process_group("gloo")
    set_variables(GLOO_SOCKET_IFNAME="nonesuch0")
    overspill.offload(jobs.odd_sizes(), **jobs.budgets())


@contextlib.contextmanager
def ctrl_c(seconds, reaches):
    """It must end the block, even on a rank that it does not reach."""
    kill = os.kill if reaches else lambda *_: None
    timer = threading.Timer(seconds, kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        yield
    with contextlib.suppress(KeyboardInterrupt):
        timer.join()
    distributed.barrier()


@job
def interrupts(rank, port):
    """Ctrl-C reaches both ranks, each at its own moment, or else only rank 1."""
    plain, sharded = start_sharded(rank, port, timeout=10 * TIMEOUT)
    optimizer, moments = overspill.AdamW(sharded.parameters()), random.Random(rank)
    settings = {"data": jobs.points, "loss": jobs.squared, "parts": 1}
    jobs.train(sharded, jobs.whole, optimizer, **settings)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As a notebook does for each cell.
    sharded(jobs.points(0))
    for trial in range(16):
        with ctrl_c(moments.uniform(0.005, 0.06), reaches=rank == 1 or trial % 4):
            jobs.train(sharded, jobs.whole, optimizer, range(10_000), **settings)
        optimizer.zero_grad()
        overspill.save("interrupted", sharded, optimizer)
        plain.load_state_dict(jobs.values_of(sharded))
        jobs.squared(plain, jobs.points(trial)).backward()
        jobs.squared(sharded, jobs.own(jobs.points(trial))).backward()
        with overspill.gathered():
            for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
                torch.testing.assert_close(ours.grad.clone(), theirs.grad)
        steps = [int(state["step"]) for state in optimizer.state.values()]
        assert jobs.mean(steps[0]) == min(steps) == max(steps)
        plain.zero_grad()
        optimizer.zero_grad()
    overspill.resume("interrupted", sharded, optimizer)
    assert_same_weights(sharded, plain, atol=0, rtol=0)


@job
def interrupts_of_the_engine(rank, port):
    """Rank 1 is interrupted where the script has let rank 0 run ahead, and then in saves."""
    _, sharded = start_sharded(rank, port, timeout=10 * TIMEOUT)
    config = CONFIG | {"train_batch_size": 8, "optimizer": {"type": "AdamW"}}
    config |= {"scheduler": {"type": "WarmupLR"}, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(model=sharded, config=config)

    def train(saves):
        for step in range(10_000):
            engine.zero_grad()
            engine.backward(jobs.squared(engine, jobs.points(step)))
            engine.step()
            if saves:
                engine.save_checkpoint("engine")
                overspill.save("plain", sharded)

    def assert_alike():
        engine.zero_grad()
        hidden = len(engine._accumulator._hidden)
        for count in engine.micro_steps, engine.global_steps, engine.get_lr()[0], hidden:
            assert jobs.mean(count) == count

    for owner, name in (engine.lr_scheduler, "step"), (sharded, "zero_grad"), (overspill, "save"):
        stock, calls = getattr(owner, name), itertools.count(1)

        def interrupted(*args, stock=stock, calls=calls):
            if next(calls) == 2 and rank == 1:
                signal.raise_signal(signal.SIGINT)
            return stock(*args)

        with mock.patch.object(owner, name, interrupted), pytest.raises(KeyboardInterrupt):
            train(saves=name == "save")
        assert_alike()
    moments = random.Random(rank)
    for trial in range(8):
        with ctrl_c(moments.uniform(0.005, 0.1), reaches=rank == 1 or trial % 2):
            train(saves=True)
        assert_alike()
        path, _ = engine.load_checkpoint("engine")
        assert path == f"engine/global_step{engine.global_steps}"


def statuses_of(children, frozen):
    """A process that does not end, or that `frozen` says will not, is killed."""
    deadline, statuses = time.monotonic() + 60, dict.fromkeys(children)
    while time.monotonic() < deadline and None in list(statuses.values())[frozen:]:
        time.sleep(0.02)
        for child in [child for child, status in statuses.items() if status is None]:
            ended, status = os.waitpid(child, os.WNOHANG)
            statuses[child] = os.waitstatus_to_exitcode(status) if ended else None
    for child in [child for child, status in statuses.items() if status is None]:
        os.kill(child, signal.SIGKILL)
    return list(statuses.values())


def main(names):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # It imports much.
    assert overspill.load  # So does this.
    gc.freeze()  # Each process would walk all of it as it ends.
    statuses = {}
    for name in names:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        children = []
        for rank in range(2):
            if not (child := os.fork()):
                with open(f"{name}.{rank}.log", "w") as log:
                    os.dup2(log.fileno(), 2)
                torch.manual_seed(0)
                JOBS[name](rank, port)
                return
            children.append(child)
        statuses[name] = statuses_of(children, frozen=name == "frozen_in_a_save")
    Path("statuses").write_text(json.dumps(statuses))


if __name__ == "__main__":
    main(sys.argv[1:] or JOBS)
