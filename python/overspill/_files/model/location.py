"""Making sure that a model's folder, or its name on the hub, is fit to be read from."""

import contextlib
import os

from ..._native import FormatError, StorageError, recover_save


def prepare_location(source: str, subfolder: str | None = None) -> None:
    """Tidies what a killed save left. Raises for what is neither a folder nor a possible name."""
    if os.path.isdir(source):
        _recover(source)
        if subfolder:
            _recover(os.path.join(source, subfolder))
    elif os.path.exists(source):
        raise FormatError(
            f"{source} is a file, but not GGUF. Give the model's folder, or its name on the hub."
        )
    elif source.startswith((".", "/")) or source.count("/") > 1:
        raise FormatError(f"cannot find the model {source}: there is no such folder")


def _recover(folder: str) -> None:
    # A folder that cannot be tidied holds a whole save, or lacks its config. It is never a mix.
    with contextlib.suppress(StorageError):
        recover_save(folder)
