"""The arguments of `overspill generate`."""

import json
import sys
from typing import Annotated

from typer import Argument, Option

from .._base.console import say
from .._jobs.generate.settings import GenerateSettings, Sparse
from .invocation import import_libraries, reporting_mistakes, settings_among
from .options import AsJson, Device, Disk, Dtype, Gpu, Quantize, Ram, RandomWeights, Trace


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
    """Stream a language model's reply, or chat with it."""
    settings = GenerateSettings(**settings_among(locals()))
    screen = None if as_json else sys.stdout
    with reporting_mistakes():
        settings.check()
        settings.tune_threads()
        import_libraries()
        from .._jobs.generate.command import run_generation

        result = run_generation(settings, screen)
    say(str(result))
    if as_json:
        print(json.dumps(result.to_dict()))
