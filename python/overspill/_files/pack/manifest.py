"""A pack's manifest, as JSON. Whatever is read is well formed."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..._base import schema
from ..._native import FormatError
from . import files
from .feed_forward import FeedForward
from .layout import WINDOWS

VERSION = 2
_FORMAT = "overspill-pack"
_LONGEST_BYTES = 100_000_000


class Quality(NamedTuple):
    """Measured on held-out text."""

    active_fraction: float
    predicted_fraction: float
    recall: float
    false_positive_rate: float
    window_fractions: list[float]


class LayerEntry(NamedTuple):
    paths: FeedForward
    neurons: int
    width: int
    rank: int
    table_checksum: int
    predictor_checksum: int
    quality: Quality


class TensorMark(NamedTuple):
    form: str  # Its dtype, shape and any strides.
    checksum: int


class Fingerprint(NamedTuple):
    tensors: dict[str, TensorMark]
    stamp: str  # A digest of the files' paths, sizes and times, and of the tensors' offsets.


class Manifest(NamedTuple):
    tag: str
    dtype: str
    predictor_dtype: str
    layers: list[LayerEntry]
    copies: dict[str, int]  # The checksum of each file that came from the source.
    weights: Fingerprint


def damaged(path: Path | str, cause: str) -> FormatError:
    return FormatError(f"{path} is damaged: {cause}. Run overspill pack again.")


def encode(record: Any) -> bytes:
    """A named tuple, in an envelope with the version and a checksum."""
    contents = _to_json(record)
    envelope = {
        "format": _FORMAT,
        "version": VERSION,
        "checksum": _checksum_of(contents),
        "contents": contents,
    }
    return json.dumps(envelope, indent=1).encode() + b"\n"


def decode(path: Path, kind: Any) -> Any:
    """What `encode` wrote of the named tuple `kind`."""
    try:
        match read_json(path):
            case {"format": str(name), "version": int(version)} as envelope if name == _FORMAT:
                if version != VERSION and (version, kind) != (1, Manifest):
                    raise FormatError(
                        f"{path} is of version {version}, and this release reads up to version "
                        f"{VERSION}. Upgrade overspill, or run overspill pack again."
                    )
            case _:
                raise ValueError("it is not a pack's manifest")
        contents = envelope.get("contents")
        if envelope.get("checksum") != _checksum_of(contents):
            raise ValueError("its checksum does not match")
        if version == 1 and isinstance(contents, dict):
            contents = contents | {"predictor_dtype": contents.get("dtype")}
        return schema.parse(kind, contents)
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None


def read_json(path: Path) -> Any:
    """Raises ValueError if it is not JSON."""
    with files.reading(path) as file:
        data = file.read(min(path.stat().st_size, _LONGEST_BYTES))
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None


def read(path: Path) -> Manifest:
    manifest: Manifest = decode(path, Manifest)
    if cause := _fault_in(manifest):
        raise damaged(path, cause)
    return manifest


def _fault_in(manifest: Manifest) -> str | None:
    if not re.fullmatch("[0-9a-f]{8}", manifest.tag):
        return "its tag is not 8 hexadecimal digits"
    if manifest.dtype not in ("float32", "bfloat16", "float16"):
        return "its dtype is unknown"
    if (manifest.dtype, manifest.predictor_dtype) not in (
        (manifest.dtype, manifest.dtype),
        ("float32", "bfloat16"),
    ):
        return "its predictors' dtype does not go with its own"
    if "config.json" not in manifest.copies:
        return "it names no config.json"
    if any("/" in name or "\0" in name for name in manifest.copies):
        return "it names a file outside its folder"
    if not 0 < len({layer.paths.name for layer in manifest.layers}) == len(manifest.layers):
        return "it has no layers, or has one twice"
    for layer in manifest.layers:
        *fractions, windows = layer.quality
        if (
            min(layer.neurons, layer.width, layer.rank) < 1
            or len(windows) != len(WINDOWS)
            or not all(0 <= fraction <= 1 for fraction in (*fractions, *windows))
        ):
            return f"a figure for {layer.paths.name} is out of range"
    return None


def _checksum_of(contents: Any) -> int:
    return files.checksum(json.dumps(contents, sort_keys=True, separators=(",", ":")).encode())


def _to_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _to_json(each) for key, each in value.items()}
    return [_to_json(each) for each in value] if isinstance(value, list) else value
