"""`overspill train`."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch

from .._native import BudgetError, Error
from .._report import Report, report, trace
from .job import Job, prepare
from .precision import LossScale
from .progress import say, training_progress
from .sequences import Batch
from .settings import TrainSettings

_MOST_SKIPS_IN_A_ROW = 25


@dataclasses.dataclass(frozen=True)
class TrainResult:
    losses: list[float]
    tokens_per_second: float
    report: Report
    out: Path

    def to_dict(self) -> dict[str, Any]:
        return {
            "losses": [loss if math.isfinite(loss) else None for loss in self.losses],
            "eval_losses": [],
            "tokens_per_second": self.tokens_per_second,
            "report": self.report.to_dict(),
            "out": str(self.out),
        }

    def __str__(self) -> str:
        # Single batches differ too much to show a trend.
        span = math.ceil(len(self.losses) / 5)
        first, last = statistics.fmean(self.losses[:span]), statistics.fmean(self.losses[-span:])
        return (
            f"{self.report}\n"
            f"Mean loss: {first:.3f} in the first fifth of the steps, {last:.3f} in the last. "
            f"{self.tokens_per_second:,.0f} tokens/s.\nThe model is in {self.out}"
        )


def run_training(settings: TrainSettings) -> TrainResult:
    job = prepare(settings)
    # The model is saved before the trace is written, so that a failure there loses nothing.
    with trace(job.model, settings.trace) if settings.trace else contextlib.nullcontext():
        with _naming_the_remedy_for_memory(job):
            losses, tokens_per_second = _run_steps(job, settings)
        result = TrainResult(losses, tokens_per_second, report(job.model), settings.out)
        say(f"Saving to {settings.out}")
        job.save(settings.out)
    return result


def _run_steps(job: Job, settings: TrainSettings) -> tuple[list[float], float]:
    """Returns the losses, and the speed after the first step."""
    steps_in_epoch = math.ceil(len(job.sequences) / (settings.batch * settings.accum))
    steps = settings.steps or math.ceil(settings.epochs * steps_in_epoch)
    batches = job.sequences.steps(settings.batch, settings.accum, settings.seed)
    optimizer = job.optimizer
    scale = LossScale(job.model.dtype)
    losses: list[float] = []
    skips = 0
    torch.manual_seed(settings.seed)
    with training_progress(steps) as show:
        start, tokens = time.perf_counter(), 0
        for step, micro_batches in zip(range(steps), batches, strict=False):
            losses.append(_accumulate(job, micro_batches, scale.value))
            norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), settings.clip or math.inf)
            skips = 0 if norm.isfinite() else skips + 1
            scale.update(overflowed=skips > 0)
            if skips >= min(steps, _MOST_SKIPS_IN_A_ROW) or (
                step == steps - 1 and not math.isfinite(losses[-1])
            ):
                raise Error("the gradients are not finite. Lower --lr, or try --dtype float32.")
            if skips:
                say(f"Step {step + 1} is skipped: its gradient is not finite.")
            else:
                for group in optimizer.param_groups:
                    group["lr"] = settings.learning_rate(step, steps)
                optimizer.step()
            optimizer.zero_grad()

            tokens += sum(batch.targets + len(batch.tokens) for batch in micro_batches)
            seconds = time.perf_counter() - start
            speed = tokens / seconds
            show(step + 1, losses[-1], speed, seconds / max(step, 1) * (steps - step - 1))
            if step == 0:
                start, tokens = time.perf_counter(), 0
    return losses, speed


def _accumulate(job: Job, micro_batches: list[Batch], scale: float) -> float:
    """Leaves the gradient of the mean loss over all their tokens, and returns that loss."""
    targets = sum(batch.targets for batch in micro_batches)
    total = torch.zeros((), device=job.device)
    for batch in micro_batches:
        tokens, labels = batch.tokens.to(job.device), batch.labels.to(job.device)
        loss = _next_token_loss(job.model, tokens, labels) * (batch.targets / targets)
        (loss * scale).backward()
        total += loss.detach()
    for parameter in job.model.parameters():
        if scale != 1 and parameter.grad is not None:
            parameter.grad.mul_(1 / scale)
    return total.item()


def _next_token_loss(model: Any, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    outputs = model(input_ids=tokens, labels=labels, use_cache=False)
    if outputs.logits is None:
        return cast(torch.Tensor, outputs.loss)
    # The model has a loss of its own, and some of those, such as BART's, do not shift the labels.
    logits = outputs.logits[:, :-1].flatten(0, 1).float()
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten())


@contextlib.contextmanager
def _naming_the_remedy_for_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(
            error
        ):
            raise
        budget = "--gpu" if job.device.type == "cuda" else "--ram"
        raise BudgetError(
            "memory ran out for activations. Lower --batch (and raise --accum to keep the step's "
            f"size), lower --seq, or leave them more room by lowering {budget}."
        ) from error
