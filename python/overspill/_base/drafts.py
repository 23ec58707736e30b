"""Saves of several files, which leave the old ones whole or the new ones whole."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from .._native import Drafting

_ADAPTER = [r"adapter_model\.(safetensors|bin)"]


def drafting(
    folder: str | os.PathLike[str], supersedes: Collection[str] = (), variant: str | None = None
) -> Drafting:
    """An empty folder, whose files enter `folder` all at once if the block ends without an error.

    At that moment, files whose whole names match a regular expression in `supersedes` vanish. So
    do a model's earlier weights, if the draft has weights of that `variant`, and likewise an
    adapter's. Other files stay. Another draft of the same folder waits for this one to end.
    """
    suffix = re.escape(f".{variant}" if variant else "")
    weights = [
        rf"model{suffix}(-\d+-of-\d+)?\.safetensors",
        rf"model\.safetensors\.index{suffix}\.json",
    ]

    def find_superseded(draft: Path) -> list[str]:
        renewed = [each for kind in (weights, _ADAPTER) if _matching(draft, kind) for each in kind]
        return _matching(Path(folder), [*supersedes, *renewed])

    return Drafting(folder, find_superseded)


def _matching(folder: Path, patterns: Collection[str]) -> list[str]:
    names = (path.name for path in folder.iterdir() if not path.is_dir())
    return [name for name in names if any(re.fullmatch(pattern, name) for pattern in patterns)]
