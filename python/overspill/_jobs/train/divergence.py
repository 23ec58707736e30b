"""Telling a run that has ruined the model from one that has trained it."""

import math

import torch

from ..._data.batches import collate
from ..._native import Error
from .job import Job
from .loss import evaluate
from .progress import Progress
from .rescue import Rescue
from .settings import TrainSettings

_MOST_RISE = 2.0  # In the loss, which makes the right tokens seven times less likely.


def check(job: Job, settings: TrainSettings, progress: Progress, rescue: Rescue) -> None:
    """Tries the final weights, which no step has seen, on the rows of the first step."""
    batch = progress.batch
    rows = next(job.dataset.training.shuffled(batch * settings.accum, settings.seed))
    micro_batches = (collate(rows[at : at + batch]) for at in range(0, len(rows), batch))
    with rescue.guarding():
        now = evaluate(job.model, micro_batches)
    guessing = math.log(job.model.config.get_text_config().vocab_size)
    first = progress.losses[0] if math.isfinite(progress.losses[0]) else guessing
    # A few short answers can rise from nearly zero in a sound run, but not to near a guess.
    if not now <= max(first + _MOST_RISE, guessing / 2):
        cause = f"the loss on the first step's rows went from {first:.3g} to {now:.3g}"
        raise error(cause, job, settings)


def error(cause: str, job: Job, settings: TrainSettings) -> Error:
    in_fp16 = job.model.dtype == torch.float16
    return Error(
        f"training diverged, so no model was saved: {cause}. Start again in another --out, with "
        f"--lr below {settings.peak_rate:g}" + ", or with --dtype float32" * in_fp16 + "."
    )
