"""Writing the trained model or adapter, so that no failure on the way loses the run."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._base.console import say
from ..._base.errors import first_line
from ..._models.adapters.merging import merge
from ..._models.decoded_copy import DecodedCopy, is_packed
from ..._native import Error, StorageError
from ..._sharding import roles
from ..._sharding.roles import gathered
from ..saving.writing import saving, write_adapter, write_model
from . import run_file, space
from .checkpoints import Checkpoints
from .holding import free_bytes, until_written
from .job import Job
from .run_file import Run
from .settings import TrainSettings

_SMALL_FILES_BYTES = 2**20


def save(job: Job, settings: TrainSettings, run: Run, checkpoints: Checkpoints) -> None:
    """The weights first go into a checkpoint, from which --resume can repeat all that follows.

    The result enters --out at the same moment as the run.json that calls the run finished.
    """
    out = settings.out
    trained = space.output_bytes(job.model, dataclasses.replace(settings, merge=False))
    whole = space.output_bytes(job.model, settings)

    def write(what: str, size: int, writer: Callable[..., None], model: Any, to: Path) -> None:
        @roles.on_first
        def attempt() -> None:
            with saving(to, job.tokenizer, job.originals) as pending:
                writer(model, job.originals, pending)
                if to == out:
                    run_file.write(pending, dataclasses.replace(run, finished=True))

        say(f"Saving {what} to {to}")
        until_written(what, out, 2 * size + _SMALL_FILES_BYTES, attempt)

    if roles.collect(free_bytes(out) or 0)[0] >= trained + 2 * whole:
        with contextlib.suppress(StorageError):
            checkpoints.save_weights(job, run)
    try:
        if settings.lora:
            to = out / "adapter" if settings.merge else out
            write("the adapter", trained, write_adapter, job.model, to)
        else:
            write("the model", whole, write_model, job.model, out)
    except Exception as error:  # Not one that waiting would mend.
        until_written("a checkpoint", out, trained, lambda: checkpoints.save_weights(job, run))
        raise Error(
            f"cannot save the model ({type(error).__name__}: {first_line(error)}). Its weights are "
            f"safe in {checkpoints.folder}, and the same command with --resume tries again."
        ) from error
    if settings.merge:
        write("the merged model", whole, write_model, _merged(job, out), out)
    checkpoints.remove_weights(run)


def _merged(job: Job, out: Path) -> Any:
    try:
        base = job.model.get_base_model()
        copy = DecodedCopy(base, out) if is_packed(base) else None
        with gathered():
            merged = merge(job.model, copy)
        return copy or merged
    except Error as error:
        raise Error(
            f"cannot merge: {str(error).rstrip('.')}. The adapter is safe in {out / 'adapter'}, "
            "and overspill merge can merge it later."
        ) from error
