"""The arguments of `overspill merge`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .._base.console import printable
from .._jobs.folder import existing_part
from .._jobs.settings import ModelSettings, check_writable
from .invocation import import_libraries, reporting_mistakes
from .options import AsJson, Disk, Ram


def merge(
    adapter: Annotated[
        str, Argument(metavar="ADAPTER", help="An adapter's folder, or its name on the hub.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where to write the full model.")],
    ram: Ram = "auto",
    disk: Disk = None,
    as_json: AsJson = False,
) -> None:
    """Add an adapter to its base model, a layer at a time, and write the full model."""
    settings = ModelSettings(
        model=adapter,
        dtype=None,
        random_weights=False,
        trace=None,
        gpu="auto",
        ram=ram,
        disk=disk,
        device="cpu",
    )
    with reporting_mistakes():
        check_writable("--out", out, existing_part(out))
        import_libraries()
        from .._jobs.merge import run_merge

        base = run_merge(settings, out)
    closing = (
        f"Merged {adapter} into {base}. The model is in {out}.\n"
        f"To try it: overspill generate {shlex.quote(str(out))} --prompt Hello"
    )
    print(json.dumps({"base": base, "out": str(out)}) if as_json else printable(closing))
