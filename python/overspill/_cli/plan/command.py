"""`overspill plan`."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from ... import _interop as interop
from ..._machine import description
from ..._machine.description import Machine
from ..._native import Error, StorageError
from ..._plan import picture
from ..._plan.plan import Plan, make_plan, smallest_hiding_batch
from ..._plan.planner import Planner, Request
from ..._plan.text import describe
from ..._probe import measure
from ..console import say
from ..extras import require
from ..language_model import LanguageModel
from ..train.precision import choose_dtype
from .settings import PlanSettings, Task

_DEFAULT_SEQ = 512
_DEFAULT_RANK = 16


@dataclasses.dataclass(frozen=True)
class PlanResult:
    plan: Plan
    hiding_batch: int | None

    def to_dict(self) -> dict[str, Any]:
        return self.plan.to_dict() | {"smallest_hiding_batch": self.hiding_batch}

    def __str__(self) -> str:
        hiding = "none that fits can hide the transfers"
        if self.hiding_batch is not None:
            hiding = f"--batch {self.hiding_batch} is the smallest that hides the transfers"
        elif self.plan.task == "train":
            hiding += ". A larger --accum spreads the update over more tokens"
        return describe(self.plan, {"batch": hiding})


def run_plan(settings: PlanSettings) -> PlanResult:
    asked_dtype = interop.resolve_dtype(settings.dtype)
    budgets = interop.engine_options(interop.CPU, settings.gpu, settings.ram, settings.disk).budgets
    rank = settings.lora or (_DEFAULT_RANK if settings.task is Task.LORA else None)
    if rank:
        require("peft", "lora", "planning LoRA")
    figures = settings.plot and require("matplotlib.figure", "plot", "--plot")
    source = LanguageModel(settings)
    seq = settings.seq or min(_DEFAULT_SEQ, source.context or _DEFAULT_SEQ)
    if source.context and source.context < seq:
        raise Error(f"--seq is {seq}, but {settings.model} takes at most {source.context} tokens")
    machine = _machine(settings, budgets.disk_folders)
    trains = settings.task is not Task.GENERATE
    dtype = asked_dtype or source.config.dtype or torch.float32
    if trains:
        dtype, note = choose_dtype(asked_dtype, source.config.dtype, machine.has_fast_bf16)
        if note:
            say(note)
    request = Request(
        source.config,
        dtype,
        trains,
        seq,
        gpu=settings.gpu,
        ram=settings.ram,
        accum=settings.accum,
        lora=rank,
        moments_dtype=getattr(torch, settings.moments_dtype.value),
        gradient_checkpointing=settings.gradient_checkpointing,
        random_weights=settings.random_weights,
    )
    planner = Planner(request, machine)
    plan = make_plan(planner, settings.batch)
    if settings.plot is not None:
        _plot(figures, planner, plan, settings.plot)
    return PlanResult(plan, smallest_hiding_batch(planner, settings.batch))


def _machine(settings: PlanSettings, folders: list[str]) -> Machine:
    if settings.machine is None:
        device = interop.resolve_device(settings.device)
        if (found := measure.cached_for(device, folders)) is None:
            say("Measuring this machine, which is needed only once.")
            found = measure.probe(folders)
        return Machine(found | {"name": "this machine"}, device.type == "cuda")
    found = description.read(settings.machine)
    wanted, has_gpu = (settings.device or "auto").partition(":")[0], found.get("gpu") is not None
    if wanted not in ("auto", "cpu", *["cuda"] * has_gpu):
        raise Error(f"the machine {settings.machine} has no device '{settings.device}'")
    return Machine(found, has_gpu and wanted != "cpu")


def _plot(figures: Any, planner: Planner, plan: Plan, path: Path) -> None:
    figure = figures.Figure(figsize=(7, 4.5), layout="constrained")
    picture.draw(figure.subplots(), planner, plan)
    try:
        figure.savefig(path, dpi=110, format=path.suffix[1:].lower() or "png")
    except OSError as error:
        raise StorageError(f"cannot write to {path} (--plot): {error.strerror}") from None
    except (ValueError, RuntimeError) as error:
        raise Error(f"cannot draw {path} (--plot): {error}") from None
