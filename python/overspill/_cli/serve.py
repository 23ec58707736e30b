"""The arguments of `overspill serve`."""

from typing import Annotated

from typer import Argument, Option

from .._base.extras import require
from .._jobs.serve.settings import KEY_VARIABLE, ServeSettings
from .invocation import import_libraries, reporting_mistakes, settings_among
from .options import Device, Disk, Dtype, Gpu, Quantize, Ram, RandomWeights, Trace


def serve(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A name on the Hugging Face hub, a .gguf file, or the folder of a model or "
            "adapter. NAME:Q4_K_M picks one of the GGUF files there.",
        ),
    ],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            metavar="KEY",
            envvar=KEY_VARIABLE,
            help="What clients must send. Other users can see a flag, but not the variable.",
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
) -> None:
    """Answer OpenAI clients from a language model."""
    settings = ServeSettings(**settings_among(locals()))
    with reporting_mistakes():
        settings.check()
        require("aiohttp", "serve", "overspill serve")
        import_libraries()
        from .._jobs.serve.command import run_server

        run_server(settings)
