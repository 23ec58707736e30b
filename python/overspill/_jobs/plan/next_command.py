"""The command that follows from a plan."""

import shlex

from ..._planning.plan import Plan
from ..settings import MomentsDtype, is_auto
from .settings import PlanSettings


def next_command(plan: Plan, settings: PlanSettings) -> str:
    """The one that runs the job or, if it does not fit, plans a smaller one."""
    trains = plan.task != "generate"
    flags: dict[str, object] = {
        "--dtype": settings.dtype,
        "--quantize": settings.quantize and settings.quantize.value,
        "--gpu": None if is_auto(settings.gpu) else settings.gpu,
        "--ram": None if is_auto(settings.ram) else settings.ram,
        "--device": settings.device,
    }
    if trains:
        moments = settings.moments_dtype
        flags = {
            "--batch": plan.batch,
            "--seq": plan.seq,
            "--accum": plan.accum if plan.accum > 1 else None,
            "--lora": settings.rank,
            "--moments-dtype": None if moments is MomentsDtype.FLOAT32 else moments.value,
        } | flags
    switches = [word for folder in settings.disk or () for word in ("--disk", str(folder))]
    switches += ["--random-weights"] * settings.random_weights
    if plan.fits:
        switches += ["--no-gradient-checkpointing"] * (
            trains and not settings.gradient_checkpointing
        )
        start = ["train", settings.model, "--data", "FILE", "--out", "DIR"]
        return "To run it: " + _line(
            start if trains else ["generate", settings.model], flags, switches
        )

    flags |= {"--task": None if trains else "generate", "--machine": settings.machine}
    flags |= {"--batch": plan.batch, "--seq": plan.seq}
    if flags["--gpu"] or flags["--ram"]:
        what, flags = "automatic budgets", flags | {"--gpu": None, "--ram": None}
    elif plan.batch > 1:
        what, flags = "a smaller batch", flags | {"--batch": plan.batch // 2}
    elif plan.task == "train":
        what, flags = "an adapter instead", flags | {"--lora": 16}
    else:
        what, flags = "shorter rows", flags | {"--seq": max(1, plan.seq // 2)}
    return f"To try {what}: " + _line(["plan", settings.model], flags, switches)


def _line(start: list[str], flags: dict[str, object], switches: list[str]) -> str:
    given = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    return shlex.join(["overspill", *start, *given, *switches])
