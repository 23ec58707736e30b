"""The arguments of `overspill generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from .._base.console import say
from .._jobs.generate.settings import GenerateSettings, Sparse
from .invocation import import_libraries, reporting_mistakes, settings_among
from .options import AsJson, Device, Disk, Dtype, Gpu, Quantize, Ram, RandomWeights, Trace

_BATCH = "A file of prompts"


def generate(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A name on the Hugging Face hub, a .gguf file, or the folder of a model, adapter "
            "or pack. NAME:Q4_K_M picks one of the GGUF files there.",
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
    prompts: Annotated[
        list[str] | None,
        Option(
            metavar="FILE",
            help="Rows with a prompt or messages, in JSON, CSV or Parquet, or text with a prompt "
            "on each line. Also a folder or a pattern.",
            rich_help_panel=_BATCH,
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="For the answers, as JSON Lines.", rich_help_panel=_BATCH),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on after the answers in --out.", rich_help_panel=_BATCH)
    ] = False,
    prompt_field: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="The field to answer. Repeat it to join several.",
            rich_help_panel=_BATCH,
        ),
    ] = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    random_weights: RandomWeights = False,
    trace: Trace = None,
    gpu: Gpu = "auto",
    ram: Ram = "auto",
    disk: Disk = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Stream a language model's reply, chat with it, or answer a file of prompts."""
    settings = GenerateSettings(**settings_among(locals()))
    screen = None if as_json else sys.stdout
    with reporting_mistakes():
        settings.check()
        settings.tune_threads()
        import_libraries()
        from .._jobs.generate.batch import BatchResult, run_batch
        from .._jobs.generate.command import run_generation

        result = run_batch(settings) if prompts else run_generation(settings, screen)
    say(str(result))
    if as_json:
        print(json.dumps(result.to_dict()))
    if isinstance(result, BatchResult) and result.failed:
        say(f'overspill: {result.failed:,} rows of {out} have "error" as their finish_reason')
        raise Exit(2)
