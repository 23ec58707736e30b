"""The `overspill` command."""

import typer

from .._base.console import keep_libraries_printable
from .generate import generate
from .merge import merge
from .pack import pack
from .plan import plan
from .probe import probe
from .repeats import RefusingRepeats
from .serve import serve
from .train import train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Train and run PyTorch models that do not fit in memory, across GPU, RAM and disk."""


for command in (train, merge, generate, serve, pack, plan, probe):
    app.command(cls=RefusingRepeats)(command)


def main() -> None:
    keep_libraries_printable()
    app(prog_name="overspill")
