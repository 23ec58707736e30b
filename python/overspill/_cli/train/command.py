"""`overspill train`."""

import dataclasses
import math
import statistics
from pathlib import Path
from typing import Any

import torch

from ... import _interop as interop
from ..._report import Report, report
from ..console import say
from ..language_model import naming_the_remedy_for_memory, tracing
from .job import Job, prepare
from .loop import run_steps
from .metrics import Metrics, json_number
from .micro_batch import FEWEST_STEPS, choose_batch
from .picture import draw
from .progress import FP16_LOSS_SCALE, Progress
from .save import save
from .settings import TrainSettings

_LESS_MEMORY = "Lower --batch (and raise --accum to keep the step's size), lower --seq"


@dataclasses.dataclass(frozen=True)
class TrainResult:
    progress: Progress
    tokens_per_second: float
    report: Report
    out: Path

    def to_dict(self) -> dict[str, Any]:
        return {
            "losses": list(map(json_number, self.progress.losses)),
            "eval_losses": list(map(json_number, self.progress.eval_losses)),
            "tokens_per_second": self.tokens_per_second,
            "batch": self.progress.batch,
            "report": self.report.to_dict(),
            "out": str(self.out),
        }

    def __str__(self) -> str:
        # Single batches differ too much to show a trend.
        losses, evaluated = self.progress.losses, self.progress.eval_losses
        span = math.ceil(len(losses) / 5)
        first, last = statistics.fmean(losses[:span]), statistics.fmean(losses[-span:])
        lines = [
            str(self.report),
            f"Mean loss: {first:.3f} in the first fifth of the steps, {last:.3f} in the last. "
            f"{self.tokens_per_second:,.0f} tokens/s.",
        ]
        if evaluated:
            lines += [f"Evaluation loss: {evaluated[-1]:.3f}. The lowest was {min(evaluated):.3f}."]
        return "\n".join([*lines, f"The model is in {self.out}"])


def run_training(settings: TrainSettings) -> TrainResult:
    device = interop.resolve_device(settings.device)
    with naming_the_remedy_for_memory(device, _LESS_MEMORY):
        job = prepare(settings, device)
        progress = _start(job, settings)
    _describe(job, settings, progress)
    metrics = Metrics(settings.out, after_step=progress.step)
    # The model is saved before the trace is written, so that a failure there loses nothing.
    with tracing(job.model, settings):
        with naming_the_remedy_for_memory(device, _LESS_MEMORY):
            tokens_per_second = run_steps(job, settings, progress, metrics)
        result = TrainResult(progress, tokens_per_second, report(job.model), settings.out)
        save(job, settings)
    draw(metrics)
    return result


def _start(job: Job, settings: TrainSettings) -> Progress:
    rows = job.dataset.training
    batch = settings.batch or choose_batch(job.model, rows, settings, job.free_bytes)
    scale = FP16_LOSS_SCALE if job.model.dtype == torch.float16 else None
    return Progress(
        rows.fingerprint, batch, settings.step_count(len(rows), batch), loss_scale=scale
    )


def _describe(job: Job, settings: TrainSettings, progress: Progress) -> None:
    model, rows = job.model, job.dataset.training
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    packed = rows.sequence_count > len(rows)
    say(
        f"Training {trained:,} parameters in {str(model.dtype).removeprefix('torch.')} on "
        f"{model.device}, for {progress.steps:,} steps, with {rows.token_count:,} tokens in "
        f"{rows.sequence_count:,} sequences" + f", packed into {len(rows):,} rows" * packed
    )
    if settings.steps is None and progress.steps < FEWEST_STEPS // 2:
        remedy = "Raise --epochs" + ", or pass --no-packing" * packed
        say(f"That is few steps to learn from. {remedy}.")
