"""The ranks of a job, and every call on `torch.distributed` that passes data between them."""

import atexit
import contextlib
import datetime
import socket
import time
import uuid
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

from .. import _native
from .. import _torch_private as private
from .._native import Error

_Value = TypeVar("_Value")
ROLL_CALL_SECONDS = 30.0
_LONG_WAIT = datetime.timedelta(seconds=120)
_EXIT_WAIT_SECONDS = 5.0


class Transfer:
    """A collective that is under way."""

    def __init__(self, work: Any, result: torch.Tensor) -> None:
        self.work = work
        self._result = result
        _unfinished.add(self)

    def finish(self) -> torch.Tensor:
        """With NCCL it is the stream that waits, and not the host."""
        with _talking():
            self.work.wait()
        _unfinished.discard(self)
        return self._result


_unfinished: weakref.WeakSet[Transfer] = weakref.WeakSet()


@atexit.register
def _let_transfers_end() -> None:
    """An exception leaves some. One that ends while Python shuts down aborts Gloo's thread."""
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    for transfer in list(_unfinished):
        with contextlib.suppress(RuntimeError):
            while not transfer.work.is_completed() and time.monotonic() < deadline:
                time.sleep(0.002)


class World:
    """It has groups of its own, so that the script's collectives cannot come between ours.

    Making it is a collective, as is every method.
    """

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._timeout = private.process_group_timeout()
        self._control = self._new_group("gloo")
        self._tensors = self._new_group("gloo")
        has_nccl = "cuda:nccl" in distributed.get_backend_config()
        self._gpu_tensors = self._new_group("nccl") if has_nccl else self._tensors
        # The store outlives a job that torchrun restarts.
        self._name = self.collect(uuid.uuid4().hex)[0]
        machines = self.collect(socket.gethostname())
        self.size_on_machine = machines.count(machines[self.rank])
        _native.set_ranks_on_machine(self.size_on_machine)

    def exchange(self, numbers: Sequence[int], if_slow: str | None) -> list[list[int]]:
        """Every rank's numbers. They pass between the hosts, so no GPU is waited for."""
        with _talking():
            own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            everyone = own.new_empty(self.size * len(own))
            work: Any = distributed.all_gather_into_tensor(everyone, own, self._control, True)
            if if_slow is not None:
                with contextlib.suppress(RuntimeError):
                    work.wait(_LONG_WAIT)
                if not work.is_completed():
                    warnings.warn(if_slow, stacklevel=1)
            work.wait()
        return everyone.view(self.size, -1).tolist()

    def collect(self, value: _Value) -> list[_Value]:
        values = [value] * self.size
        with _talking():
            distributed.all_gather_object(values, value, self._control)
        return values

    def sum(self, numbers: Sequence[float]) -> list[float]:
        with _talking():
            totals = torch.tensor(numbers, dtype=torch.float64, device="cpu")
            distributed.all_reduce(totals, group=self._control)
        return totals.tolist()

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives a dense tensor rank 0's values."""
        with _talking():
            run = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            distributed.broadcast(run, 0, self._group_for(run))

    def start_gather(self, pieces: torch.Tensor) -> Transfer:
        """Fills in the other ranks' equal pieces of a flat tensor."""
        with _talking():
            run = pieces.view(torch.uint8)
            own, group = run.view(self.size, -1)[self.rank], self._group_for(run)
            return Transfer(distributed.all_gather_into_tensor(run, own, group, True), pieces)

    def start_scattered_sum(self, pieces: torch.Tensor) -> Transfer:
        """Gives this rank's piece of the sum of a flat tensor, in that piece's place."""
        with _talking():
            own, group = pieces.view(self.size, -1)[self.rank], self._group_for(pieces)
            work = distributed.reduce_scatter_tensor(own, pieces, group=group, async_op=True)
            return Transfer(work, own)

    def start_sum(self, tensor: torch.Tensor) -> Transfer:
        with _talking():
            work = distributed.all_reduce(tensor, group=self._group_for(tensor), async_op=True)
            return Transfer(work, tensor)

    def call_roll(self, occasion: str) -> bool:
        """Whether every rank comes here soon. Unlike a collective, it can be given up."""
        store, key = private.process_group_store(), f"overspill/{self._name}/{occasion}"
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        with _talking():
            present = store.add(key, 1)
            while present < self.size and time.monotonic() < deadline:
                time.sleep(0.002)
                present = store.add(key, 0)
            if present == self.size:
                return True
            if store.add(key, -1) < self.size - 1:
                return False
            store.add(key, 1)  # The last rank came just now, and has gone on.
            return True

    def _group_for(self, tensor: torch.Tensor) -> Any:
        return self._gpu_tensors if tensor.is_cuda else self._tensors

    def _new_group(self, backend: str) -> Any:
        with _talking():
            return distributed.new_group(backend=backend, timeout=self._timeout)


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        # Gloo's own threads could not write to an inference tensor.
        with torch.inference_mode(False), torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Error(
            "another rank has died or stopped answering, so this one cannot go on. Look for that "
            f"rank's error, and resume from the last checkpoint. torch.distributed says: {error}"
        ) from error
