"""The checkpoints of a run: `DIR/checkpoints/step-N`, each written by `overspill.save`."""

import contextlib
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ..._base.console import say
from ..._base.errors import storage_errors
from ..._checkpoint import manifest, tree
from ..._checkpoint.live import FILE_NAME
from ..._checkpoint.resume import resume
from ..._checkpoint.save import save
from ..._native import Error, FormatError, StorageError, format_bytes
from ..._sharding import roles
from . import space
from .job import Job
from .progress import Progress
from .run_file import Run
from .settings import TrainSettings

SECONDS_BETWEEN_SAVES = 3600.0


class Checkpoints:
    def __init__(self, settings: TrainSettings) -> None:
        self.folder = settings.out / "checkpoints"
        self._settings = settings
        self._last_save = time.monotonic()

    @roles.on_first
    def complete(self) -> list[Path]:
        """Oldest first. The file has its name only once it is whole."""
        return [path for path in self._all() if (path / FILE_NAME).is_file()]

    def newest_run(self) -> Run | None:
        """Reads no weights."""
        if not (found := self.complete()):
            return None
        with self._offering_the_one_before():
            try:
                extra = tree.decode(manifest.read(found[-1]).extra, _no_tensor)
            except (ValueError, TypeError):
                extra = None
        return Run.from_dict(extra, found[-1])

    def load_newest(self, job: Job, progress: Progress) -> None:
        path = self.complete()[-1]
        say(f"Resuming from {path}")
        with self._offering_the_one_before():
            resume(path, job.model, job.optimizer if progress.step < progress.steps else None)

    @roles.on_first
    def is_due(self, step: int) -> bool:
        if (every := self._settings.save_every) is not None:
            return every > 0 and step % every == 0
        return time.monotonic() - self._last_save >= SECONDS_BETWEEN_SAVES

    @roles.on_first
    def save(self, job: Job, run: Run) -> None:
        """Older ones are removed only after this one would survive a power loss."""
        path = self._write(job.model, job.optimizer, run)
        self._remove_all_but(self.complete()[-self._settings.keep :])
        say(f"Saved {path}")

    @roles.on_first
    def save_weights(self, job: Job, run: Run) -> None:
        """After the last step, when they are all that is needed to write the model."""
        if self._path(run) not in self.complete():
            self._write(job.model, None, run)

    @roles.on_first
    def remove_weights(self, run: Run) -> None:
        """What `save_weights` wrote, in this process or in one that was killed."""
        with contextlib.suppress(Error, OSError):
            if manifest.read(self._path(run)).optimizer is None:
                self._remove_all_but([p for p in self.complete() if p != self._path(run)])
        with contextlib.suppress(OSError):  # A save that failed leaves its folders.
            self._remove_all_but(self.complete())
            self.folder.rmdir()

    @roles.on_first
    def check_room(self, job: Job, progress: Progress) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise StorageError(f"{self.folder} is a file, and checkpoints go there. Move it away.")
        settings, steps = self._settings, progress.steps - progress.step
        size = space.checkpoint_bytes(job.model, settings)
        needed = space.needed_with_checkpoints(job.model, settings, steps, len(self.complete()))
        free = shutil.disk_usage(settings.out).free
        if free >= needed or steps == 0:
            return
        lack = (
            f"checkpoints of {format_bytes(size)} each need {format_bytes(needed)} in "
            f"{settings.out}, which has {format_bytes(free)} free"
        )
        if not space.relies_on_checkpoints(settings, steps):
            say(f"Note: {lack}. If this run is stopped, it may have to start again.")
            return
        raise StorageError(
            f"{lack}. Free some space, {'lower --keep, ' * (settings.keep > 1)}choose another "
            "--out, or do without them with --save-every 0."
        )

    def _path(self, run: Run) -> Path:
        return self.folder / f"step-{run.progress.step}"

    def _write(self, model: Any, optimizer: Any, run: Run) -> Path:
        path = self._path(run)
        try:
            with storage_errors(f"cannot save a checkpoint to {path}"):
                self._remove_all_but(self.complete())
                save(path, model, optimizer, run.to_dict())
        finally:
            self._last_save = time.monotonic()
        return path

    def _all(self) -> list[Path]:
        found = [p for p in self.folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", p.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    def _remove_all_but(self, kept: list[Path]) -> None:
        """Other tools name their folders this way too, so only our own files go."""
        for path in set(self._all()) - set(kept):
            with contextlib.suppress(OSError):
                for file in path.glob(f"{FILE_NAME}*"):
                    file.unlink()
                path.rmdir()

    @contextlib.contextmanager
    def _offering_the_one_before(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            if len(found := self.complete()) < 2:
                raise
            hint = f"To resume from {found[-2].name}, move {found[-1]} away."
            raise FormatError(f"{error} {hint}") from error


def _no_tensor(_: int) -> NoReturn:
    raise ValueError("a run's description holds no tensors")
