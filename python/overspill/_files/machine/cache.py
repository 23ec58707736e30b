"""Keeping the last probe's result."""

import contextlib
import json
import os
import platform
from pathlib import Path
from typing import Any

from ..._base.saves import replace_file
from ..._native import StorageError

Description = dict[str, Any]  # docs/planning.md lists its fields.
VERSION = 1


def cache_file() -> Path:
    """One for each host, since the nodes of a cluster may share a home folder."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "overspill", f"machine-{platform.node()}.json")


def cached_description() -> Description | None:
    """What `overspill probe` last found here. It never measures, and never raises."""
    try:
        description = json.loads(cache_file().read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    is_current = isinstance(description, dict) and description.get("version") == VERSION
    return description if is_current else None


def keep(description: Description) -> None:
    """If it can."""
    with contextlib.suppress(StorageError):
        replace_file(cache_file(), json.dumps(description, indent=2).encode())
