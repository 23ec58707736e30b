"""`overspill train`."""

import dataclasses
import datetime
import math
import statistics
from pathlib import Path
from typing import Any

from ... import _interop as interop
from ..._native import StorageError
from ..._ranks import roles
from ..._ranks.start import join_ranks
from ..._report import Report, report
from ..console import say
from ..language_model import naming_the_remedy_for_memory, tracing
from . import earlier_run, identity, launch, lock, record
from .checkpoints import Checkpoints
from .deepspeed_config import following_config
from .job import Job, prepare
from .loop import run_steps
from .metrics import Metrics, json_number
from .micro_batch import FEWEST_STEPS, choose_batch
from .picture import draw
from .progress import Progress
from .record import Record
from .save import save
from .settings import TrainSettings
from .stopping import deferring_signals

_LESS_MEMORY = "Lower --batch (and raise --accum to keep the step's size), lower --seq"


@dataclasses.dataclass(frozen=True)
class TrainResult:
    progress: Progress
    tokens_per_second: float
    report: Report
    out: Path
    stopped_by: int | None = None  # The signal, if the run is not finished.

    def to_dict(self) -> dict[str, Any]:
        return {
            "losses": list(map(json_number, self.progress.losses)),
            "eval_losses": list(map(json_number, self.progress.eval_losses)),
            "tokens_per_second": self.tokens_per_second,
            "batch": self.progress.batch,
            "report": self.report.to_dict(),
            "out": str(self.out),
            "finished": self.stopped_by is None,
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
        if self.stopped_by is None:
            lines += [f"The model is in {self.out}"]
        return "\n".join(lines)


def run_training(settings: TrainSettings) -> TrainResult:
    settings = following_config(settings)
    find_device = join_ranks if launch.process_count() > 1 else interop.resolve_device
    device = find_device(settings.device)
    if roles.rank() > 0:
        settings = dataclasses.replace(settings, trace=None)
    with lock.holding(settings.out):
        checkpoints = Checkpoints(settings)
        earlier = earlier_run.find(settings, checkpoints)
        if earlier is not None:
            settings = earlier_run.with_its_choices(settings, earlier)
        began = earlier.began if earlier else roles.collect(datetime.datetime.now())[0]
        with naming_the_remedy_for_memory(device, _LESS_MEMORY):
            job = prepare(settings, device, began, earlier is None)
            marks = identity.of_settings(settings) | identity.of_job(job, settings)
            run = earlier or Record(began, marks, _start(job, settings))
            identity.check_same_on_all_ranks(marks)
            run = identity.continued(run, marks, settings)
            if run.finished:
                say(f"The run in {settings.out} is finished already, and stays as it is.")
                return TrainResult(run.progress, 0.0, report(job.model), settings.out)
            checkpoints.check_room(job, run.progress)
            if earlier is not None:
                checkpoints.load_newest(job)
        return _train(job, settings, run, checkpoints)


def _start(job: Job, settings: TrainSettings) -> Progress:
    rows = job.dataset.training
    batch = settings.batch or choose_batch(job.model, rows, settings, job.free_bytes)
    return Progress(batch, settings.step_count(len(rows), batch))


def _train(job: Job, settings: TrainSettings, run: Record, checkpoints: Checkpoints) -> TrainResult:
    progress, out = run.progress, settings.out
    record.write(out, run)
    metrics = Metrics(out, after_step=progress.step)

    def should_stop() -> bool:
        is_saved = checkpoints.is_due(progress.step) and _try_to_save(
            job, run, checkpoints, metrics
        )
        stop.agree()
        if stop.agreed is None or progress.step == progress.steps:
            return False
        if not is_saved:
            metrics.sync()
            checkpoints.save(job, run)
        return True

    # The model is saved before the trace is written, so that a failure there loses nothing.
    with deferring_signals() as stop, tracing(job.model, settings):
        _describe(job, settings, progress)
        with naming_the_remedy_for_memory(job.model.device, _LESS_MEMORY):
            tokens_per_second = run_steps(job, settings, progress, metrics, should_stop)
        result = TrainResult(progress, tokens_per_second, report(job.model), out)
        if progress.step < progress.steps:
            say(
                f"Stopped after step {progress.step:,} of {progress.steps:,}. To go on, run the "
                "same command with --resume."
            )
            return dataclasses.replace(result, stopped_by=stop.agreed)
        record.write(out, run)  # From here on, a model in the folder is this run's.
        save(job, settings)
        record.write(out, dataclasses.replace(run, finished=True))
    if checkpoints.complete():
        say(f"The model does not need {checkpoints.folder}, which you can delete.")
    draw(metrics)
    return result


def _try_to_save(job: Job, run: Record, checkpoints: Checkpoints, metrics: Metrics) -> bool:
    """Ending the run would lose the very steps that could not be saved."""
    metrics.sync()
    try:
        checkpoints.save(job, run)
    except StorageError as error:
        say(f"Step {run.progress.step:,} is not saved, and training goes on: {error}")
        return False
    return True


def _describe(job: Job, settings: TrainSettings, progress: Progress) -> None:
    model, rows = job.model, job.dataset.training
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    where = model.device if roles.count() == 1 else f"{roles.count()} ranks ({model.device.type})"
    packed = rows.sequence_count > len(rows)
    say(
        f"Training {trained:,} parameters in {str(model.dtype).removeprefix('torch.')} on "
        f"{where}, for {progress.steps:,} steps, with {rows.token_count:,} tokens in "
        f"{rows.sequence_count:,} sequences" + f", packed into {len(rows):,} rows" * packed
    )
    if settings.steps is None and progress.steps < FEWEST_STEPS // 2:
        remedy = "Raise --epochs" + ", or pass --no-packing" * packed
        say(f"That is few steps to learn from. {remedy}.")
    schedule = settings.config.schedule if settings.config else None
    if schedule and schedule.total_steps and schedule.total_steps < progress.steps:
        say(
            f"The config's schedule ends at step {schedule.total_steps:,}, so later steps have its "
            'lowest rate. Set total_num_steps to "auto", or pass --steps.'
        )
