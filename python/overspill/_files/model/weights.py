"""A model's files of weights: transformers chooses and downloads them, and we read their tables."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

from transformers import modeling_utils

from ..._base.errors import first_line
from ..._native import FormatError, StorageError
from .entry import FileEntry
from .intercept import intercepting
from .location import prepare_location
from .pytorch_archive import read_archive
from .safetensors import read_header


def resolve(
    resolver: Callable[..., Any], source: str, **arguments: Any
) -> tuple[list[str], dict[str, Any] | None]:
    """Calls transformers' resolver, which gives the files' paths and any index's metadata."""
    if os.path.isdir(source):
        prepare_location(source, arguments["download_kwargs"].get("subfolder"))
    # For other models it has the hub convert a .bin in the background, and downloads that too.
    if not arguments["use_safetensors"]:
        arguments["is_remote_code"] = True
    arguments.setdefault("is_remote_code", False)
    try:
        with intercepting(modeling_utils, "get_checkpoint_shard_files", _checked_shards):
            paths, metadata = resolver(source, **arguments)
    except OSError as error:
        if error.errno is not None:
            raise
        raise FormatError(f"found no weights for {source}: {first_line(error)}") from error
    return paths, metadata


def read_entries(paths: Iterable[str]) -> dict[str, FileEntry]:
    entries: dict[str, FileEntry] = {}
    for path in paths:
        entries |= read_header(path) if path.endswith(".safetensors") else read_archive(path)
    return entries


def versions_of(paths: Iterable[str]) -> dict[str, tuple[int, int] | None]:
    """What differs once a file is replaced. Take it before reading them."""
    versions: dict[str, tuple[int, int] | None] = dict.fromkeys(paths)
    for path in versions:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            versions[path] = status.st_size, status.st_mtime_ns
    return versions


def check_unchanged(versions: dict[str, tuple[int, int] | None]) -> None:
    for path, version in versions_of(versions).items():
        if version != versions[path]:
            raise StorageError(f"{path} changed while it was being loaded. Load it again.")


def _checked_shards(original: Callable[..., Any], source: str, index: str, **hub: Any) -> Any:
    try:
        with open(index, "rb") as file:
            fields = json.load(file)
        shards = {PurePath(shard) for shard in fields["weight_map"].values()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        shards = set()
    for shard in sorted(shards):
        if shard.is_absolute() or ".." in shard.parts:
            raise FormatError(f"{index} names {shard}, which is outside its folder")
        path = os.path.join(source, hub.get("subfolder") or "", shard)
        if os.path.isdir(source) and not os.path.isfile(path):
            raise FormatError(f"{source} lacks {shard}, which its index names. Download it again.")
    if not shards or not isinstance(fields.get("metadata"), dict):
        raise FormatError(
            f'{index} is not a valid index of shards, with "metadata" and "weight_map". Download '
            "it again."
        )
    return original(source, index, **hub)
