"""Finding a model's files, in a folder or on the hub."""

import json
import os
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import transformers
from transformers.utils import cached_file

from .._native import FormatError
from .pytorch_archive import read_archive
from .safetensors import Entry, read_header

HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _is_gguf(source: str) -> bool:
    if not os.path.isdir(source):
        return source.lower().endswith((".gguf", "-gguf", "_gguf"))
    suffixes = {os.path.splitext(name)[1].lower() for name in os.listdir(source)}
    return ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}


def read_config(source: str, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The model's config with `kwargs` applied, and those of them that are not settings of it."""
    if _is_gguf(source) or kwargs.get("gguf_file"):
        raise FormatError(
            f"{source} is GGUF, which overspill does not read. Use its safetensors release."
        )
    if os.path.isdir(source):
        if not os.path.isfile(os.path.join(source, kwargs.get("subfolder", ""), "config.json")):
            raise FormatError(f"{source} is not a model folder: it has no config.json")
    elif os.path.exists(source):
        raise FormatError(f"{source} is a file. Give the model's folder, or its name on the hub.")
    elif source.startswith((".", "/")) or source.count("/") > 1:
        raise FormatError(f"cannot find the model {source}: there is no such folder")
    kwargs.setdefault("trust_remote_code", False)
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, **kwargs
        )
    except Exception as error:  # The hub, the JSON reader and each config class have their own.
        if "trust_remote_code" in str(error):
            raise FormatError(
                f"{source} needs code of its own to run. If you trust it, pass "
                "trust_remote_code=True to overspill.load."
            ) from error
        where = "" if os.path.isdir(source) else " (it is not a folder, so the hub was asked)"
        raise FormatError(f"cannot load the model {source}{where}: {first_line(error)}") from error
    if getattr(config, "quantization_config", None) or kwargs.get("quantization_config"):
        raise FormatError(
            f"{source} has a quantization_config, which overspill does not support. "
            "Use the unquantized model."
        )
    return config, {key: value for key, value in unused.items() if key in kwargs}


def find_tensors(
    source: str, variant: str | None, use_safetensors: bool | None, **hub: Any
) -> dict[str, Entry]:
    """Where each tensor of a single or sharded checkpoint is. Downloads it if need be."""

    def fetch(name: str) -> str | None:
        try:
            return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)
        except OSError as error:
            raise FormatError(f"cannot get {name} of {source}: {first_line(error)}") from error

    suffix = f".{variant}" if variant else ""
    formats = [("model", "safetensors", read_header)] * (use_safetensors is not False)
    formats += [("pytorch_model", "bin", read_archive)] * (use_safetensors is not True)
    for stem, extension, read in formats:
        if single := fetch(f"{stem}{suffix}.{extension}"):
            return read(single)
        if index := fetch(f"{stem}.{extension}.index{suffix}.json"):
            return _read_shards(source, _read_index(index), fetch, read)
    names = " or ".join(f"{stem}{suffix}.{extension}" for stem, extension, _ in formats)
    raise FormatError(f"{source} has no weights: found no {names}, and no index of shards")


def _read_shards(
    source: str,
    shard_of: dict[str, str],
    fetch: Callable[[str], str | None],
    read: Callable[[str], dict[str, Entry]],
) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for shard in sorted(set(shard_of.values())):
        path = fetch(shard)
        if path is None:
            raise FormatError(f"{source} lacks {shard}, which its index names. Download it again.")
        entries |= read(path)
    for name, shard in shard_of.items():
        if name not in entries:
            raise FormatError(f"{shard} of {source} lacks {name}, which the index says it holds")
    return entries


def _read_index(path: str) -> dict[str, str]:
    try:
        with open(path, "rb") as file:
            shard_of = dict(json.load(file)["weight_map"])
        shards = [PurePath(shard) for shard in shard_of.values()]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise FormatError(f"{path} is not a valid index of shards. Download it again.") from None
    for shard in shards:
        if shard.is_absolute() or ".." in shard.parts:
            raise FormatError(f"{path} names {shard}, which is outside its folder")
    return shard_of
