"""The training loop."""

import math
import time
from collections.abc import Callable

import torch

from ..._base.console import say, training_progress
from ..._data.batches import Batch, collate
from ..._sharding import roles
from ...deepspeed._accumulator import zero_missing_gradients
from ...deepspeed._loss_scale import LossScale
from ...deepspeed._settings import Scaling
from . import divergence
from .job import Job
from .loss import accumulate, evaluate
from .metrics import Metrics
from .passes import Passes
from .progress import Progress
from .rescue import Rescue
from .settings import TrainSettings

_MOST_SKIPS_IN_A_ROW = 25
_DEFAULT_EVALUATIONS = 10
_FP16_SCALING = Scaling(initial=1024.0, dynamic=True, window=500, least=2**-10)


def run_steps(
    job: Job,
    settings: TrainSettings,
    progress: Progress,
    metrics: Metrics,
    should_stop: Callable[[], bool],
    rescue: Rescue,
) -> float:
    """Goes on from `progress`. Returns the tokens a second, after the first step.

    `should_stop` is called after each step, when all of the run's state is fit to be saved.
    """
    batch, steps, evaluation = progress.batch, progress.steps, job.dataset.evaluation
    groups = job.dataset.training.shuffled(batch * settings.accum, settings.seed, progress.position)
    evaluate_every = settings.eval_every or math.ceil(steps / _DEFAULT_EVALUATIONS)
    speed, scale = _Speed(), LossScale(_scaling(job, settings))
    passes = Passes(job, progress)
    scale.load_state_dict(progress.loss_scale)
    with training_progress(steps) as show:
        while progress.step < steps:
            start, rows = time.perf_counter(), next(groups)
            with rescue.guarding():
                loss = passes.run(
                    rows, lambda each: _find_gradients(job, settings, progress, scale, each)
                )
            values = _update(job, settings, progress, scale, loss, len(rows))
            speed.add(
                sum(len(sequence) for row in rows for sequence in row), time.perf_counter() - start
            )
            step = progress.step
            show(step, values["loss"], speed.tokens_per_second, speed.step_seconds * (steps - step))
            try:
                if evaluation is not None and (step % evaluate_every == 0 or step == steps):
                    with rescue.guarding():
                        loss = evaluate(job.model, map(collate, evaluation.in_order(batch)))
                    values["eval_loss"] = loss
                    progress.eval_losses.append(loss)
                    say(f"Evaluation loss after step {step}: {loss:.3f}")
            finally:
                metrics.append(step, values)
            if progress.skips_in_a_row >= min(steps, _MOST_SKIPS_IN_A_ROW):
                raise divergence.error("the gradients are not finite", job, settings)
            if should_stop():
                break
    return speed.tokens_per_second


def _scaling(job: Job, settings: TrainSettings) -> Scaling:
    if job.model.dtype != torch.float16:
        return Scaling()
    config = settings.config
    return config.scaling if config and config.dtype == torch.float16 else _FP16_SCALING


def _find_gradients(
    job: Job,
    settings: TrainSettings,
    progress: Progress,
    scale: LossScale,
    micro_batches: list[Batch],
) -> float:
    # Dropout depends on nothing but the seed, step and rank. The host's generator keeps 32 bits.
    seed = settings.seed * 1_000_003 + progress.step + roles.rank() * 2_654_435_761
    torch.manual_seed(seed % 2**32)
    return accumulate(job.model, micro_batches, scale.value)


def _update(
    job: Job, settings: TrainSettings, progress: Progress, scale: LossScale, loss: float, rows: int
) -> dict[str, float]:
    if settings.config is not None:
        zero_missing_gradients(job.model.parameters())
    norm = scale.unscale_and_clip(job.model.parameters(), settings.clip)
    rate = settings.learning_rate(progress.step, progress.steps, progress.updates)
    if skipped := not math.isfinite(norm):
        say(f"Step {progress.step + 1} is skipped: its gradient is not finite.")
    else:
        for group in job.optimizer.param_groups:
            group["lr"] = rate
        job.optimizer.step()
    job.optimizer.zero_grad()
    scale.update(overflowed=skipped)
    progress.loss_scale = scale.state_dict()
    progress.count_step(rows, loss, skipped)
    return {"loss": loss, "learning_rate": rate, "grad_norm": norm}


class _Speed:
    """The first step warms things up, so it counts only until there is another."""

    def __init__(self) -> None:
        self._steps = self._tokens = 0
        self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        if self._steps == 1:
            self._tokens, self._seconds = 0, 0.0
        self._steps += 1
        self._tokens += tokens
        self._seconds += seconds

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0

    @property
    def step_seconds(self) -> float:
        return self._seconds / max(self._steps - 1, 1)
