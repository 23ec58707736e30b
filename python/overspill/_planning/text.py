"""A plan, in words for a newcomer."""

import shutil
import sys
import textwrap
from collections.abc import Iterable

from .._native import format_bytes
from .plan import RATED_TERABYTES, Plan

_UNITS = ("days", 86400), ("hours", 3600), ("minutes", 60)
_LARGE_NUMBERS = ("trillion", 10**12), ("billion", 10**9), ("million", 10**6)
_TASKS = {"train": "trains", "lora": "trains a LoRA adapter for", "generate": "runs"}
_LIMITS = {
    "link": "moving data to and from the GPU",
    "host_update": "the optimizer's update on the CPU",
    "host_products": "how fast the CPU and the GPU together read the weights in RAM",
    "disk_read": "reading from the disk",
    "disk_write": "writing to the disk",
}
_TYPICAL_STEPS = 1000  # For the wear of a run whose length is not known.
_NOTABLE_WEAR = 0.01
_WIDEST = 100


def duration(seconds: float) -> str:
    for name, unit in _UNITS:
        if seconds >= 2 * unit:
            return f"{figure(seconds / unit)} {name}"
    return f"{figure(seconds)} seconds"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def paragraphs(texts: Iterable[str]) -> str:
    """Each starts a line. In a terminal, they are broken between words."""
    width = min(shutil.get_terminal_size((0, 0)).columns, _WIDEST)
    if not (width and sys.stdout.isatty()):
        return "\n".join(texts)
    whole_words = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(text, width, **whole_words) for text in texts)  # type: ignore[arg-type]


def describe(plan: Plan, steps: int | None = None, advice: Iterable[str] = ()) -> str:
    """The verdict first. `steps` is the length of the run, if that is known."""
    if not plan.fits:
        causes = (f"{cause[:1].upper()}{cause[1:].rstrip('.')}." for cause in plan.obstacles)
        return paragraphs(
            [f"The job does not fit on {plan.machine}.", *causes, _job(plan), *_int8(plan)]
        )
    if plan.task == "generate":
        speed = f"writes about {figure(plan.tokens_per_second)} tokens a second"
    elif steps is None:
        speed = f"takes about {duration(plan.step_seconds)} a step, which is "
        speed += f"{figure(plan.tokens_per_second)} tokens a second"
    else:
        speed = f"takes about {duration(steps * plan.step_seconds)} for {count_of(steps, 'step')}"
    verdict = f"The job fits on {plan.machine}, and {speed}."
    rest = _job(plan), _memory(plan), _limit(plan), *_int8(plan), *advice
    return paragraphs([verdict, *rest, *_wear(plan, steps), *plan.assumptions])


def _job(plan: Plan) -> str:
    large = (
        f"{figure(plan.parameters / n)} {name}"
        for name, n in _LARGE_NUMBERS
        if plan.parameters >= n
    )
    size = next(large, f"{plan.parameters:,}")
    rows = f"{count_of(plan.batch, 'row')} of {count_of(plan.seq, 'token')} at a time"
    return (
        f"It {_TASKS[plan.task]} a model of {size} parameters, in {plan.dtype} on the "
        f"{_processor(plan)}, with {rows}"
        + f", {plan.accum:,} times in a step" * (plan.accum > 1)
        + "."
    )


def _memory(plan: Plan) -> str:
    peak = {tier: format_bytes(size) for tier, size in plan.peak_bytes.items()}
    parts = [f"{peak['gpu']} of GPU memory"] * (plan.device == "cuda") + [f"{peak['ram']} of RAM"]
    disk = f"{peak['disk']} of scratch space" if plan.peak_bytes["disk"] else "no scratch space"
    text = f"It needs {', '.join(parts)} and {disk} on the disk."
    tier = "gpu" if plan.device == "cuda" else "ram"
    if plan.peak_bytes[tier] > (budget := plan.budget_bytes[tier]):
        text += (
            f" That is more than the --{tier} budget of {format_bytes(budget)}, since PyTorch "
            "itself and the activations come on top."
        )
    return text


def _limit(plan: Plan) -> str:
    if plan.bottleneck == "compute":
        return f"Memory and the disk keep up, so the {_processor(plan)} sets the speed."
    fraction = plan.busy_seconds["compute"] / plan.step_seconds
    working = f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
    return (
        f"The speed is limited by {_LIMITS[plan.bottleneck]}. The model itself runs for {working} "
        "of the time."
    )


def _int8(plan: Plan) -> list[str]:
    if (other := plan.with_int8_moments) is None:
        return []
    size = int(other["disk_bytes"])
    disk = f"{format_bytes(size)} of scratch space" if size else "no scratch space"
    text = f"With --moments-dtype int8, the job would need {disk}"
    if not plan.fits:
        return [f"{text}, and would fit."]
    gain = plan.step_seconds / other["step_seconds"]
    return [text + f", and run about {gain:.1f} times as fast" * (gain >= 1.05) + "."]


def _wear(plan: Plan, steps: int | None) -> list[str]:
    if not plan.terabytes_written_per_day:
        return []
    each = plan.moved_bytes["disk_written"]
    total = each * (steps or _TYPICAL_STEPS)
    text = f"This run writes {format_bytes(total)} to the drive."
    if steps is None:
        text = f"Each step writes {format_bytes(each)} to the drive."
    if (fraction := total / 1e12 / RATED_TERABYTES) >= _NOTABLE_WEAR:
        subject = "That is" if steps else f"{_TYPICAL_STEPS:,} steps come to"
        text += (
            f" {subject} {fraction:,.0%} of what a consumer SSD is rated for in its life. To write "
            "less, raise --ram or --batch, or use --moments-dtype int8 or --lora."
        )
    return [text]


def _processor(plan: Plan) -> str:
    return "GPU" if plan.device == "cuda" else "CPU"
