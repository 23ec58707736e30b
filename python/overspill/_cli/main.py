"""The `overspill` command: its arguments, and how results and mistakes are shown."""

import atexit
import contextlib
import gc
import importlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .._native import Error
from .console import Forgiving, say
from .generate.settings import GenerateSettings, Sparse
from .options import (
    Accum,
    AsJson,
    Device,
    Disk,
    Dtype,
    Gpu,
    GradientCheckpointing,
    Model,
    Moments,
    Ram,
    RandomWeights,
    Trace,
)
from .pack.settings import PackSettings
from .plan.settings import PlanSettings, Task
from .train import launch
from .train.settings import MomentsDtype, Schedule, TrainSettings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_CHECKPOINTS = "Checkpoints"
_LORA = "LoRA"


@app.callback()
def overview() -> None:
    """Train and run PyTorch models that do not fit in memory, across GPU, RAM and disk."""


@app.command()
def train(
    context: typer.Context,
    model: Model,
    data: Annotated[
        Path,
        Option(metavar="FILE", help="Text or conversations, as text, JSON, CSV, TSV or Parquet."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the model and its metrics.")],
    text_field: Annotated[
        str | None,
        Option(metavar="NAME", help="The field to train on, if it is none of the usual ones."),
    ] = None,
    eval_data: Annotated[
        str | None,
        Option(metavar="FILE|FRACTION", help="A file to evaluate on, or a share to hold out."),
    ] = None,
    eval_every: Annotated[
        int | None,
        Option(min=1, help="Steps between evaluations.", show_default="a tenth of the run"),
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Optimizer steps, in place of --epochs.")
    ] = None,
    epochs: Annotated[float, Option(help="Passes over the data.")] = 1,
    batch: Annotated[
        int | None,
        Option(
            min=1,
            max=2**20,
            metavar="N",
            help="Rows in a micro-batch. Under torchrun, the ranks share them.",
            show_default="the largest that fits",
        ),
    ] = None,
    seq: Annotated[
        int | None,
        Option(
            min=2,
            help="Tokens in a row.",
            show_default="512, or the longest conversation up to 2048",
        ),
    ] = None,
    accum: Accum = 1,
    packing: Annotated[
        bool, Option(help="Let short examples share a row, where the model keeps them apart.")
    ] = True,
    lr: Annotated[
        float | None,
        Option(min=0, help="The peak learning rate.", show_default="2e-5, or 1e-4 with --lora"),
    ] = None,
    warmup: Annotated[
        float, Option(min=0, help="Steps of warm-up or, below 1, their share.")
    ] = 0.03,
    schedule: Annotated[
        Schedule, Option(help="How the rate falls after warm-up.")
    ] = Schedule.COSINE,
    weight_decay: Annotated[float, Option(min=0, help="On matrices, not biases or norms.")] = 0.01,
    clip: Annotated[float, Option(min=0, help="The largest gradient norm. 0 is no limit.")] = 1.0,
    seed: Annotated[
        int, Option(min=0, max=2**32, metavar="N", help="For shuffling and dropout.")
    ] = 0,
    lora: Annotated[
        int | None,
        Option(
            min=1,
            max=2**12,
            metavar="RANK",
            help="Train an adapter of this rank, and leave the model frozen.",
            rich_help_panel=_LORA,
        ),
    ] = None,
    lora_alpha: Annotated[
        float | None,
        Option(
            min=0,
            help="The adapter is scaled by this over its rank.",
            show_default="twice the rank",
            rich_help_panel=_LORA,
        ),
    ] = None,
    lora_targets: Annotated[
        list[str] | None,
        Option(
            metavar="NAMES",
            help="The layers to adapt, such as q_proj,v_proj.",
            show_default="all linear layers but the head",
            rich_help_panel=_LORA,
        ),
    ] = None,
    merge: Annotated[
        bool,
        Option(
            "--merge",
            help="Write a full model, and the adapter in DIR/adapter.",
            rich_help_panel=_LORA,
        ),
    ] = False,
    save_every: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Steps between checkpoints. With 0, it saves only when it is stopped.",
            show_default="hourly",
            rich_help_panel=_CHECKPOINTS,
        ),
    ] = None,
    keep: Annotated[
        int, Option(min=1, metavar="N", help="Checkpoints to keep.", rich_help_panel=_CHECKPOINTS)
    ] = 1,
    resume: Annotated[
        bool,
        Option(
            "--resume",
            help="Go on from the last checkpoint in DIR, or start if there is none.",
            rich_help_panel=_CHECKPOINTS,
        ),
    ] = False,
    deepspeed: Annotated[
        Path | None, Option(metavar="FILE", help="Take the settings from a DeepSpeed config.")
    ] = None,
    dtype: Dtype = None,
    moments_dtype: Moments = MomentsDtype.FLOAT32,
    gradient_checkpointing: GradientCheckpointing = True,
    random_weights: RandomWeights = False,
    trace: Trace = None,
    gpu: Gpu = "auto",
    ram: Ram = "auto",
    disk: Disk = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a causal language model, and write one that plain transformers loads."""
    arguments = _settings_among(locals())
    settings = TrainSettings(**arguments, given=_typed(context))
    with (
        contextlib.redirect_stderr(Forgiving(sys.stderr)),
        _reporting_mistakes(),
        launch.quiet_unless_first(),
    ):
        settings.check()
        _import_libraries()
        from .train.command import run_training

        result = run_training(settings)
    shown = json.dumps(result.to_dict()) if as_json else result
    if launch.is_first():
        stream = sys.stdout if result.stopped_by is None else Forgiving(sys.stdout)
        print(shown, file=stream, flush=True)
    if result.stopped_by is not None:
        raise typer.Exit(128 + result.stopped_by)


@app.command()
def generate(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A name on the Hugging Face hub, or the folder of a model, adapter or pack.",
        ),
    ],
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="What to answer or continue. Without it, chat.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in a reply.")] = 512,
    temperature: Annotated[
        float | None, Option(min=0, help="Sample at this temperature.", show_default="greedy")
    ] = None,
    top_p: Annotated[
        float | None,
        Option(min=0, max=1, help="Sample from the likeliest tokens that add up to this."),
    ] = None,
    seed: Annotated[
        int | None,
        Option(min=0, max=2**32, metavar="N", help="For sampling.", show_default="a new one"),
    ] = None,
    draft: Annotated[
        str | None,
        Option(metavar="MODEL", help="A small model whose guesses are checked several at a time."),
    ] = None,
    sparse: Annotated[
        Sparse | None,
        Option(
            help="For a pack: read whole layers, only the neurons that fire, or only those that "
            "are predicted to, which is lossy.",
            show_default="the faster of off and exact",
        ),
    ] = None,
    dtype: Dtype = None,
    random_weights: RandomWeights = False,
    trace: Trace = None,
    gpu: Gpu = "auto",
    ram: Ram = "auto",
    disk: Disk = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Stream a language model's reply, or chat with it."""
    settings = GenerateSettings(**_settings_among(locals()))
    screen = None if as_json else sys.stdout
    with _reporting_mistakes():
        settings.check()
        if sparse in (Sparse.EXACT, Sparse.PREDICTED):
            _shorten_spinning()
        _import_libraries()
        from .generate.command import run_generation

        result = run_generation(settings, screen)
    say(str(result))
    if as_json:
        print(json.dumps(result.to_dict()))


@app.command()
def pack(
    model: Model,
    calibrate: Annotated[
        Path,
        Option(metavar="FILE", help="Text like what the model will write, in any format of train."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the pack.")],
    text_field: Annotated[
        str | None,
        Option(metavar="NAME", help="The field to read, if it is none of the usual ones."),
    ] = None,
    tokens: Annotated[
        int, Option(min=64, max=2**24, metavar="N", help="The most tokens to calibrate on.")
    ] = 32768,
    recall: Annotated[
        float | None,
        Option(help="The share of firing neurons that predictors must find.", show_default="0.97"),
    ] = None,
    dtype: Dtype = None,
    gpu: Gpu = "auto",
    ram: Ram = "auto",
    disk: Disk = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Prepare a ReLU model, so that generate reads only the neurons that fire."""
    settings = PackSettings(**_settings_among(locals()), random_weights=False, trace=None)
    with contextlib.redirect_stderr(Forgiving(sys.stderr)), _reporting_mistakes():
        settings.check()
        _import_libraries()
        from .pack.command import run_packing

        result = run_packing(settings)
    print(json.dumps(result.to_dict()) if as_json else result)


@app.command()
def plan(
    model: Model,
    task: Annotated[Task, Option(help="What to plan.")] = Task.TRAIN,
    batch: Annotated[int, Option(min=1, max=2**20, metavar="N", help="Rows in a micro-batch.")] = 1,
    seq: Annotated[
        int | None,
        Option(
            min=1,
            max=2**24,
            metavar="N",
            help="Tokens in a row. In generating, those before the next.",
            show_default="512",
        ),
    ] = None,
    accum: Accum = 1,
    lora: Annotated[
        int | None,
        Option(
            min=1,
            max=2**12,
            metavar="RANK",
            help="Train an adapter of this rank.",
            show_default="16 with --task lora",
        ),
    ] = None,
    machine: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="What overspill probe --json printed, or laptop, desktop or node.",
            show_default="this one",
        ),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw speed against the tokens in a step.")
    ] = None,
    dtype: Dtype = None,
    moments_dtype: Moments = MomentsDtype.FLOAT32,
    gradient_checkpointing: GradientCheckpointing = True,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Plan a run that has this flag.")
    ] = False,
    gpu: Gpu = "auto",
    ram: Ram = "auto",
    disk: Disk = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a job fits, and how fast it would be. It reads only the model's config."""
    settings = PlanSettings(**_settings_among(locals()), trace=None)
    with _reporting_mistakes():
        settings.check()
        _import_libraries()
        from .plan.command import run_plan

        result = run_plan(settings)
    print(json.dumps(result.to_dict()) if as_json else result)


@app.command()
def probe(disk: Disk = None, as_json: AsJson = False) -> None:
    """Measure this machine's disk, memory, link and arithmetic, and keep the result for plans."""
    with _reporting_mistakes():
        _import_libraries()
        from .probe import describe, run_probe

        found = run_probe(disk)
    print(json.dumps(found) if as_json else describe(found))


def _shorten_spinning() -> None:
    """PyTorch's idle threads spin for milliseconds, on the cores that many small reads need."""
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _import_libraries() -> None:
    """Called late, so that help and mistakes do not wait for PyTorch."""
    if "torch" in sys.modules:
        return
    # Their objects never die, and searching them for garbage would take seconds.
    gc.disable()
    try:
        importlib.import_module("transformers.modeling_utils")
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or extension modules would report them as leaks.


def _settings_among(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("as_json", "context")}


def _typed(context: typer.Context) -> frozenset[str]:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return frozenset(name for name, s in sources.items() if s and s.name == "COMMANDLINE")


@contextlib.contextmanager
def _reporting_mistakes() -> Iterator[None]:
    """Also keeps standard output for the result."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Error as error:
        print(f"overspill: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


def main() -> None:
    app(prog_name="overspill")
