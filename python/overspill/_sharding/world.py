"""The ranks of a job, and the calls on `torch.distributed` that pass data between them."""

import contextlib
import socket
import time
import uuid
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

from .. import _native
from .._native import Error
from .._torch import private
from . import leaving
from .collective import Collective, Group, talking

_Value = TypeVar("_Value")
ROLL_CALL_SECONDS = 30.0


class World:
    """It has groups of its own, so that the script's collectives cannot come between ours.

    Making it is a collective, as is every method but `call_off`.
    """

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.timeout = private.process_group_timeout() or distributed.default_pg_timeout
        self.has_nccl = "cuda:nccl" in distributed.get_backend_config()
        self._control = self.new_group("gloo")
        self._tensors = self.new_group("gloo")
        self._gpu_tensors = self.new_group("nccl") if self.has_nccl else self._tensors
        # The store outlives a job that torchrun restarts.
        self._name = self.collect(uuid.uuid4().hex)[0]
        machines = self.collect(socket.gethostname())
        self._on_machine = [r for r, name in enumerate(machines) if name == machines[self.rank]]
        self.rank_on_machine = self._on_machine.index(self.rank)
        self.size_on_machine = len(self._on_machine)
        _native.set_ranks_on_machine(self.size_on_machine)

    def new_group(self, backend: str) -> Group:
        try:
            group = distributed.new_group(backend=backend, timeout=self.timeout)
        except (RuntimeError, ValueError) as error:
            leaving.note_failure()
            raise Error(
                f"rank {self.rank} cannot set up its connections to the others with {backend}. "
                f"Every rank must come to this point, and {backend.upper()}_SOCKET_IFNAME must "
                "name a network interface on which they reach each other, such as eth0, or lo on "
                f"one machine. torch.distributed says: {error}"
            ) from error
        leaving.adopt(group)
        return Group(group)

    def collect(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        with talking():
            distributed.all_gather_object(values, value, self._control())
        return values

    def collect_on_machine(self, value: _Value) -> list[_Value]:
        values = self.collect(value)
        return [values[rank] for rank in self._on_machine]

    def sum(self, numbers: Sequence[float]) -> list[float]:
        with talking():
            totals = torch.tensor(numbers, dtype=torch.float64, device="cpu")
            distributed.all_reduce(totals, group=self._control())
        return totals.tolist()

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Gives a dense tensor the values that it has on one rank."""
        with talking():
            run = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            distributed.broadcast(run, source, self._group_for(run))

    def start_gather(self, pieces: torch.Tensor) -> Collective:
        """Fills in the other ranks' equal pieces of a flat tensor."""
        with talking():
            run = pieces.view(torch.uint8)
            own, group = run.view(self.size, -1)[self.rank], self._group_for(run)
            work = distributed.all_gather_into_tensor(run, own, group, True)
            return Collective(work, pieces, group)

    def start_scattered_sum(self, pieces: torch.Tensor) -> Collective:
        """Gives this rank's piece of the sum of a flat tensor, in that piece's place."""
        with talking():
            own, group = pieces.view(self.size, -1)[self.rank], self._group_for(pieces)
            work = distributed.reduce_scatter_tensor(own, pieces, group=group, async_op=True)
            return Collective(work, own, group)

    def start_sum(self, tensor: torch.Tensor) -> Collective:
        with talking():
            group = self._group_for(tensor)
            work = distributed.all_reduce(tensor, group=group, async_op=True)
            return Collective(work, tensor, group)

    def call_roll(self, occasion: str, unless: str) -> bool:
        """Whether every rank comes here soon, or one passes `unless` to `call_off`.

        Unlike a collective, it can be given up.
        """
        store, key = private.process_group_store(), self._key(occasion)
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        with talking():
            present = store.add(key, 1)
            while present < self.size and time.monotonic() < deadline:
                if store.check([self._key(unless)]):
                    return True
                time.sleep(0.002)
                present = store.add(key, 0)
            if present == self.size:
                return True
            if store.add(key, -1) < self.size - 1:
                return False
            store.add(key, 1)  # The last rank came just now, and has gone on.
            return True

    def call_off(self, reason: str) -> None:
        with contextlib.suppress(RuntimeError):  # The store may have gone with its rank.
            private.process_group_store().set(self._key(reason), "")

    def _key(self, name: str) -> str:
        return f"overspill/{self._name}/{name}"

    def _group_for(self, tensor: torch.Tensor) -> Any:
        return self._gpu_tensors() if tensor.is_cuda else self._tensors()
