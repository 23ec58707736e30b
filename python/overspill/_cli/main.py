"""The `overspill` command."""

import json

import typer

from .._base.console import keep_libraries_printable, printable
from .generate import generate
from .invocation import import_libraries, reporting_mistakes
from .merge import merge
from .options import AsJson, Disk
from .pack import pack
from .plan import plan
from .repeats import RefusingRepeats
from .train import train

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Train and run PyTorch models that do not fit in memory, across GPU, RAM and disk."""


def probe(disk: Disk = None, as_json: AsJson = False) -> None:
    """Measure this machine's disk, memory, link and arithmetic, and keep the result for plans."""
    with reporting_mistakes():
        import_libraries()
        from .probe import describe, run_probe

        found = run_probe(disk)
    print(json.dumps(found) if as_json else printable(describe(found)))


for command in (train, merge, generate, pack, plan, probe):
    app.command(cls=RefusingRepeats)(command)


def main() -> None:
    keep_libraries_printable()
    app(prog_name="overspill")
