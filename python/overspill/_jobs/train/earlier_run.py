"""What `--out` holds already, and whether this command may go on with it."""

import dataclasses
from pathlib import Path

from ..._base.console import say
from ..._native import StorageError
from ..._sharding import roles
from ..folder import holds_weights
from . import identity, run_file
from .checkpoints import Checkpoints
from .run_file import Run
from .settings import TrainSettings


@roles.on_first
def find(settings: TrainSettings, checkpoints: Checkpoints) -> Run | None:
    """The run to go on from, or None to start afresh. Raises if that would lose anything."""
    out = settings.out
    noted, has_model = run_file.read(out), holds_weights(out)
    has_checkpoint = bool(checkpoints.complete())
    # A finished run whose model is gone can make it again from a checkpoint.
    finished = noted if noted and noted.finished and (has_model or not has_checkpoint) else None
    if (
        noted is None
        and not has_checkpoint
        and not has_model
        and _has_content(out / "metrics.jsonl")
    ):
        raise StorageError(
            f"{out} already holds a metrics.jsonl that is not from overspill train. Choose another "
            "--out, or move that file away."
        )
    if has_model and not (noted and noted.progress.step == noted.progress.steps):
        raise StorageError(
            f"{out} already holds a model, which this run would overwrite. Choose another --out, "
            "or move that model away."
        )
    if not settings.resume:
        if finished:
            raise StorageError(
                f"{out} already holds a finished run. Choose another --out, or delete that folder. "
                f"To train its model further, give {out} as MODEL."
            )
        if has_checkpoint or has_model or _has_content(out / "metrics.jsonl"):
            action = "go on with it" if has_checkpoint else "start it again (it has no checkpoint)"
            raise StorageError(
                f"{out} already holds a run. Add --resume to {action}, or choose another --out."
            )
        return None
    earlier = finished or checkpoints.newest_run()
    if earlier is None:
        say(f"There is no checkpoint in {out}, so this run starts from the beginning.")
        return None
    batch = earlier.progress.batch
    identity.check_same(
        earlier.identity | {"--batch": batch},
        {"--batch": settings.batch or batch} | identity.of_settings(settings),
        settings,
    )
    return earlier


def with_its_choices(settings: TrainSettings, earlier: Run) -> TrainSettings:
    """What was chosen for one machine must not be chosen again for another."""
    dtype = settings.dtype or earlier.identity.get("--dtype")
    return dataclasses.replace(settings, batch=earlier.progress.batch, dtype=dtype)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
