"""The arguments of `overspill probe`."""

import json

from .._base.console import printable
from .invocation import import_libraries, reporting_mistakes
from .options import AsJson, Disk


def probe(disk: Disk = None, as_json: AsJson = False) -> None:
    """Measure this machine's disk, memory, link and arithmetic, and keep the result for plans."""
    with reporting_mistakes():
        import_libraries()
        from .._jobs.probe import describe, run_probe

        found = run_probe(disk)
    print(json.dumps(found) if as_json else printable(describe(found)))
