"""Finding the GGUF model that a path or a name stands for."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from huggingface_hub import constants

from ..._base.errors import storage_errors
from ..._native import FormatError
from ..model.errors import explaining_failure
from ..model.hub import hub_arguments
from .choice import choose, holds_other_weights, models_among
from .header import Gguf, read_gguf
from .repository import RemoteGguf, in_cache, on_hub

_REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_ADDRESS = re.compile(r"https?://|(hf|huggingface)\.co/")
_USUAL_TAG = "Q4_K_M"  # As in llama.cpp. A folder has none, since it may hold unrelated models.


def find_gguf(source: str, gguf_file: str | None = None, **kwargs: Any) -> Gguf | None:
    """The headers of the model, or None if `source` does not stand for a GGUF one.

    Downloads no weights, so pass the result to `fetch_gguf` before reading any. Of `kwargs`, only
    those that say where files come from are used.
    """
    if os.path.isfile(source):
        return read_gguf(source) if _is_gguf(source) else None
    place, tag = source, None
    if ":" in source and not os.path.isdir(source):
        place, _, tag = source.rpartition(":")
    if tag and gguf_file:
        raise FormatError(f"{source} already names a file, so gguf_file cannot be given too")
    arguments = hub_arguments(kwargs)
    subfolder = arguments.pop("subfolder", "")
    if os.path.isdir(place):
        return _in_folder(os.path.join(place, subfolder) if subfolder else place, tag, gguf_file)
    if _ADDRESS.match(source):
        raise FormatError(
            f"{source} is a web address. Give the model's name on the hub, as in OWNER/NAME, or "
            "OWNER/NAME:Q4_K_M for a GGUF file."
        )
    if source.lower().endswith(".gguf") and not gguf_file and not (tag and _is_name(place)):
        raise FormatError(f"cannot find the GGUF file {source}")
    if _is_name(place):
        return _in_repository(place, subfolder, tag, gguf_file, arguments)
    if gguf_file:
        raise FormatError(f"cannot find the model {source}: there is no such folder")
    return None


def fetch_gguf(gguf: Gguf) -> Gguf:
    """The same model, with its files on this machine. They are read in the hub's cache."""
    return gguf.repository.download(gguf.paths) if isinstance(gguf, RemoteGguf) else gguf


def exact_name(source: str, gguf: Gguf) -> str:
    """A source that stands for the very model that `source` gave, with no other argument."""
    if os.path.isfile(source):
        return source
    place = source if os.path.isdir(source) or ":" not in source else source.rpartition(":")[0]
    if os.path.isdir(place):
        return gguf.paths[0]
    if isinstance(gguf, RemoteGguf):
        return f"{place}:{gguf.paths[0].removeprefix(f'{place}/')}"
    _, _, file = (
        gguf.paths[0].rpartition(f"--{place.replace('/', '--')}/snapshots/")[2].partition("/")
    )
    return f"{place}:{file}"


def _is_name(text: str) -> bool:
    return _REPOSITORY.fullmatch(text) is not None


def _is_gguf(path: str) -> bool:
    # Ollama names its files by their hashes.
    with storage_errors(f"cannot read {path}"), open(path, "rb") as file:
        return path.lower().endswith(".gguf") or file.read(4) == b"GGUF"


def _in_folder(folder: str, tag: str | None, gguf_file: str | None) -> Gguf | None:
    if not gguf_file:
        names = glob.glob("*", root_dir=folder)
        if tag or not holds_other_weights(names):
            names += glob.glob("*/*", root_dir=folder)
        if not tag and not _holds_only_gguf(names):
            return None
        gguf_file = choose(folder, names, tag or None)
    return read_gguf(os.path.join(folder, gguf_file))


def _in_repository(
    name: str, subfolder: str, tag: str | None, gguf_file: str | None, arguments: dict[str, Any]
) -> Gguf | None:
    is_asked_for = bool(tag or gguf_file)
    repository = in_cache(name, arguments)
    if not is_asked_for and holds_other_weights(_within(subfolder, repository.files)):
        return None  # Without a wait for a hub that is out of reach.
    place = f"the cached copy of {name}"
    if not (arguments.get("local_files_only") or constants.HF_HUB_OFFLINE):
        try:
            with explaining_failure(name):
                repository, place = on_hub(name, arguments), name
        except FormatError:
            if is_asked_for and not models_among(repository.files):
                raise
    names = _within(subfolder, repository.files)
    if not is_asked_for and not _holds_only_gguf(names):
        return None
    if gguf_file and gguf_file not in names:
        choices = ", ".join(sorted(models_among(names).values())) or "none"
        raise FormatError(f"{place} has no file named {gguf_file}. Its GGUF models: {choices}.")
    file = gguf_file or choose(place, names, None if tag in ("", "latest") else tag, _USUAL_TAG)
    return repository.read(posixpath.join(subfolder, file))


def _within(subfolder: str, names: Iterable[str]) -> list[str]:
    prefix = posixpath.join(subfolder, "")
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _holds_only_gguf(names: list[str]) -> bool:
    return bool(models_among(names)) and not holds_other_weights(names)
