"""The checks on `--out` that keep a long run from ending with nowhere to save."""

import contextlib
import os
import shutil
from pathlib import Path

from .._base.errors import storage_errors
from .._native import StorageError, format_bytes


def check_kind(out: Path, for_adapter: bool) -> None:
    # Given both in one folder, transformers would load the one on top of the other.
    other, kind = (
        ("config.json", "a full model") if for_adapter else ("adapter_config.json", "an adapter")
    )
    if os.path.exists(out / other):
        raise StorageError(
            f"{out} already holds {kind}, which would be mixed up with this run's result. "
            "Choose another --out."
        )


def holds_weights(out: Path) -> bool:
    """A model's, or an adapter's."""
    names = "model*.safetensors", "pytorch_model*.bin", "adapter_model.*"
    return any(any(out.glob(name)) for name in names)


def check_room(out: Path, weight_bytes: int) -> None:
    free = shutil.disk_usage(existing_part(out)).free
    if free < 2 * weight_bytes:
        raise StorageError(
            f"saving the model needs up to {format_bytes(2 * weight_bytes)}, but {out} "
            f"has {format_bytes(free)} free. Free some space, or choose another --out."
        )


def existing_part(out: Path) -> Path:
    with storage_errors(f"cannot write to {out} (--out)"):
        for path in (out, *out.absolute().parents):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                path.stat()
                return path
    return out
