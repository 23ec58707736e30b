"""What every command does around its work: imports, settings and mistakes."""

import atexit
import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import typer

from .._base.console import say
from .._native import BudgetError, Error, format_bytes, host_memory

# PyTorch's usual build and transformers take 400 MiB, and the smallest job over 100 MiB more.
_LEAST_BEFORE_IMPORTS = 464 * 2**20
_LEAST_AFTER_IMPORTS = 160 * 2**20


def import_libraries() -> None:
    """Called late, so that help and mistakes do not wait for PyTorch."""
    if "torch" in sys.modules:
        return
    _check_free_ram(_LEAST_BEFORE_IMPORTS, "to import PyTorch")
    # Their objects never die, and searching them for garbage would take seconds.
    gc.disable()
    try:
        importlib.import_module("transformers.modeling_utils")
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or extension modules would report them as leaks.
    _check_free_ram(_LEAST_AFTER_IMPORTS, "beside PyTorch")


def _check_free_ram(least: int, purpose: str) -> None:
    """The kernel would kill the process without a word."""
    if (free := host_memory().available_bytes) < least:
        raise BudgetError(
            f"this command needs at least {format_bytes(least)} of RAM {purpose}, but only "
            f"{format_bytes(free)} is free. Free some memory, or raise the container's limit."
        )


def settings_among(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("as_json", "context")}


def typed(context: typer.Context) -> frozenset[str]:
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return frozenset(name for name, s in sources.items() if s and s.name == "COMMANDLINE")


@contextlib.contextmanager
def reporting_mistakes() -> Iterator[None]:
    """Also keeps standard output for the result."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Error as error:
        say(f"overspill: {error}")
        raise typer.Exit(2) from None
