"""What the headers of a model's GGUF files say: its settings, and where each tensor is."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._base.errors import storage_errors
from ..._native import FormatError, read_gguf_header
from ..encoded import Plane
from ..model.weights import Versions, versions_of

_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class GgufTensor(NamedTuple):
    name: str
    plane: Plane
    shape: tuple[int, ...]  # In PyTorch's order, with the columns last.
    encoding: str


@dataclasses.dataclass(frozen=True, eq=False)
class Gguf:
    """One file, or all the shards of one model. Every tensor lies whole within its file."""

    name: str  # For messages.
    paths: tuple[str, ...]
    metadata: Mapping[str, Any] = dataclasses.field(repr=False)  # Arrays are lists.
    tensors: Mapping[str, GgufTensor] = dataclasses.field(repr=False)
    # Of the files that are on this machine, from before they were read.
    versions: Versions = dataclasses.field(default_factory=dict, repr=False, kw_only=True)


def read_gguf(path: str) -> Gguf:
    """The model that `path` holds, or is any shard of."""
    return join_shards(path, _read_file)


def _read_file(path: str) -> Gguf:
    """One file on a disk, even if it is a shard."""
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise FormatError(f"cannot find the GGUF file {path}")
    versions = versions_of([path])
    with storage_errors(f"cannot read {path}"), open(path, "rb") as file:
        size_bytes = os.fstat(file.fileno()).st_size
        read = parse(path, size_bytes, lambda offset, count: os.pread(file.fileno(), count, offset))
    return dataclasses.replace(read, versions=versions)


def parse(path: str, size_bytes: int, read: Callable[[int, int], bytes]) -> Gguf:
    """One file, of which `read` gives a count of bytes at an offset."""
    metadata, entries = read_gguf_header(path, size_bytes, read)
    tensors = {
        name: GgufTensor(name, Plane(path, offset), tuple(shape), encoding)
        for name, offset, shape, encoding in entries
    }
    return Gguf(path, (path,), metadata, tensors)


def shard_paths(path: str) -> list[str]:
    """Those of the whole model, going by the name of one."""
    found = _SHARD.fullmatch(path)
    if found is None or not 1 <= int(found[2]) <= int(found[3]):
        return [path]
    return [f"{found[1]}-{n:05}-of-{found[3]}{found[4]}" for n in range(1, int(found[3]) + 1)]


def join_shards(path: str, read: Callable[[str], Gguf]) -> Gguf:
    """The model of which `path` is the only file or any shard. `read` reads one file."""
    given = read(path)
    count = _split_number(given, "split.count")
    if count is None or count <= 1:  # Merging shards leaves a count of 0, and any name.
        return given
    paths = shard_paths(path)
    if len(paths) != count:
        raise FormatError(
            f"{given.name} is one of {count} shards, by its split.count. To be found, their names "
            f"must end in -00001-of-{count:05}.gguf and so on."
        )
    shards = [given if each == path else read(each) for each in paths]
    first = shards[0]
    total = _split_number(first, "split.tensors.count")
    tensors: dict[str, GgufTensor] = {}
    for index, shard in enumerate(shards):
        for key, due in {
            "split.no": index,
            "split.count": count,
            "split.tensors.count": total,
        }.items():
            if (found := _split_number(shard, key)) != due:
                raise _mismatch(first, f"{key} is {found} in {shard.name}, where {due} is expected")
        for name, tensor in shard.tensors.items():
            if (other := tensors.setdefault(name, tensor)) is not tensor:
                raise _mismatch(first, f"{name} is in both {other.plane.path} and {shard.name}")
    if total != len(tensors):
        raise _mismatch(
            first, f"they hold {len(tensors)} tensors, and split.tensors.count is {total}"
        )
    names = tuple(shard.name for shard in shards)
    versions = {path: version for shard in shards for path, version in shard.versions.items()}
    return Gguf(first.name, names, first.metadata, tensors, versions=versions)


def _split_number(file: Gguf, key: str) -> int | None:
    value = file.metadata.get(key)
    if value is not None and type(value) is not int:
        raise FormatError(f"{key} in {file.name} is not a whole number. Download it again.")
    return value


def _mismatch(first: Gguf, cause: str) -> FormatError:
    return FormatError(
        f"the shards of {first.name} do not belong together: {cause}. Download them again."
    )
