"""The `overspill` command: its arguments, and how results and mistakes are shown."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .._native import Error
from .settings import Schedule, TrainSettings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_MEMORY = "Memory"
Model = Annotated[
    str, Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
]
Gpu = Annotated[
    str,
    Option(metavar="SIZE", help="Most GPU memory to hold, such as 8GiB.", rich_help_panel=_MEMORY),
]
Ram = Annotated[
    str, Option(metavar="SIZE", help="Most host memory to hold.", rich_help_panel=_MEMORY)
]
Disk = Annotated[
    list[Path] | None,
    Option(
        metavar="DIR",
        help="Folder for what fits in neither. Repeat it to stripe across drives.",
        show_default="~/.cache/overspill",
        rich_help_panel=_MEMORY,
    ),
]
Device = Annotated[
    str | None,
    Option(
        help="Where to compute: cuda or cpu.",
        show_default="cuda if present",
        rich_help_panel=_MEMORY,
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]


@app.callback()
def overview() -> None:
    """Train PyTorch models that do not fit in memory, across GPU, RAM and disk."""


@app.command()
def train(
    model: Model,
    data: Annotated[Path, Option(metavar="FILE", help="A text or JSON Lines file.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the model.")],
    text_field: Annotated[
        str | None, Option(help="The field of each JSON line to train on.", show_default="text")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Optimizer steps, in place of --epochs.")
    ] = None,
    epochs: Annotated[float, Option(help="Passes over the data.")] = 1,
    batch: Annotated[
        int, Option(min=1, max=2**20, metavar="N", help="Sequences in a micro-batch.")
    ] = 4,
    seq: Annotated[
        int | None, Option(min=2, help="Tokens in a sequence.", show_default="512")
    ] = None,
    accum: Annotated[
        int, Option(min=1, max=2**20, metavar="N", help="Micro-batches in a step.")
    ] = 1,
    lr: Annotated[float, Option(min=0, help="The peak learning rate.")] = 2e-5,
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
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16.", show_default="the model's")
    ] = None,
    gradient_checkpointing: Annotated[
        bool, Option(help="Recompute activations, to save memory.")
    ] = True,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Read only config.json, to try a size.")
    ] = False,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a timeline for Perfetto.")
    ] = None,
    gpu: Gpu = "auto",
    ram: Ram = "auto",
    disk: Disk = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Fine-tune a causal language model, and write one that plain transformers loads."""
    settings = TrainSettings(**{key: value for key, value in locals().items() if key != "as_json"})
    with _reporting_mistakes():
        settings.check()
        # Imported late, so that help and mistakes do not wait for PyTorch.
        from .train import run_training

        result = run_training(settings)
    print(json.dumps(result.to_dict()) if as_json else result)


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
