"""Keeping the steps so far when a pass fails, as one does if a long row runs out of memory."""

import contextlib
import traceback
from collections.abc import Callable, Iterator

from ..._base.console import say
from ..._native import Error
from ..._sharding import roles
from .job import Job
from .progress import Progress


class Rescue:
    def __init__(self, job: Job, progress: Progress, save_checkpoint: Callable[[], None]) -> None:
        self._job, self._progress, self._save_checkpoint = job, progress, save_checkpoint
        self._first_step = progress.step

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """For work that changes neither the weights nor the optimizer."""
        try:
            yield
        except Exception as error:
            # Saving takes every rank, and the others are still in their pass.
            if self._progress.step > self._first_step and roles.count() == 1:
                traceback.clear_frames(error.__traceback__)  # They hold the activations.
                self._save()
            raise

    def _save(self) -> None:
        try:
            self._job.optimizer.zero_grad()
            self._save_checkpoint()
        except Error as error:
            say(f"The steps since the last checkpoint cannot be saved: {error}")
        else:
            say("The run has failed, but its steps so far are kept. Add --resume to go on.")
