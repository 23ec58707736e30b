"""Telling whether a path or a name stands for one of diffusers' pipelines or models."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._native import FormatError
from .gguf.header import Gguf
from .gguf.location import find_gguf
from .model.errors import explaining_failure
from .model.hub import find_file, hub_arguments

INDEX = "model_index.json"


class Settings(NamedTuple):
    """A pipeline's index, or a model's config."""

    path: str
    fields: dict[str, Any]

    @property
    def is_of_a_pipeline(self) -> bool:
        return os.path.basename(self.path) == INDEX


# The last two are a model in one file, with no config.
DiffusersFiles = Settings | Gguf | str


def find_diffusers(
    source: str, kwargs: Mapping[str, Any], is_expected: bool
) -> DiffusersFiles | None:
    """Downloads no weights. Unless `is_expected`, what cannot be reached counts as not there."""
    hub, gguf_file = hub_arguments(kwargs), kwargs.get("gguf_file")
    has_config = isinstance(kwargs.get("config"), str | os.PathLike)
    if os.path.isfile(source) and source.endswith(".safetensors"):
        return source if is_expected or has_config else None
    unreachable = contextlib.suppress(*[] if is_expected else [FormatError])
    index = None
    if os.path.isdir(source) or not (":" in source or source.lower().endswith(".gguf")):
        with unreachable:
            index = None if gguf_file or hub.get("subfolder") else _path_of(source, INDEX, hub)
            if not (index or gguf_file) and (config := find_config(source, **hub)):
                return config
    if index is not None:
        return _read(index)
    if has_config:
        hub.pop("subfolder", None)  # It is the config's, as in `from_single_file`.
    with unreachable:
        gguf = find_gguf(source, gguf_file, **hub)
        # llama.cpp names the layers of all its models alike.
        if gguf and gguf.tensors and not any("blk." in name for name in gguf.tensors):
            return gguf
    return None


def find_config(source: str, **hub: Any) -> Settings | None:
    """Of one of diffusers' models."""
    path = _path_of(source, "config.json", hub)
    config = None if path is None else _read(path)
    return config if config and "_class_name" in config.fields else None


def _path_of(source: str, name: str, hub: Mapping[str, Any]) -> str | None:
    with explaining_failure(source):
        return find_file(source, name, **hub)


def _read(path: str) -> Settings:
    try:
        fields = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise FormatError(f"{path} is not a JSON object. Download it again.")
    return Settings(path, fields)
