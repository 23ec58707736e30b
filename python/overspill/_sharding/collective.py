"""A collective that is under way, and what its failure means."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .._native import Error
from . import leaving

# PyTorch raises one class for every cause, so only the words of Gloo and NCCL tell them apart.
_LOST_PEER = re.compile(
    r"closed|closure|reset by peer|broken pipe|timed? ?out|remote process|failed to recv|aborted",
    re.IGNORECASE,
)


class Group:
    """Gives a process group, which goes with the default one and so frees its port or file."""

    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)

    def __call__(self) -> Any:
        if (group := self._group()) is None:
            raise Error("the model is sharded over a process group that has been destroyed")
        return group


class Collective:
    def __init__(self, work: Any, result: torch.Tensor, group: Any) -> None:
        self.work = work
        self._group = group  # Freeing it would wait for the work.
        self._result = result
        leaving.unfinished.add(self)

    def finish(self) -> torch.Tensor:
        """With NCCL it is the stream that waits, and not the host."""
        with talking():
            self.work.wait()
        leaving.unfinished.discard(self)
        self._group = None
        return self._result


@contextlib.contextmanager
def talking() -> Iterator[None]:
    """Around a call on `torch.distributed`."""
    try:
        # Gloo's own threads could not write to an inference tensor.
        with torch.inference_mode(False), torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        leaving.note_failure()
        meaning = (
            "another rank has died or stopped answering, so this one cannot go on. Look for that "
            "rank's error, and resume from the last checkpoint"
            if _LOST_PEER.search(str(error))
            else "this rank cannot pass data to the others"
        )
        raise Error(f"{meaning}. torch.distributed says: {error}") from error
