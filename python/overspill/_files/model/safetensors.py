"""Reading where the tensors are in a safetensors file, and nothing more."""

import json
import math
import os
from typing import NamedTuple

import torch

from ..._base import schema
from ..._base.errors import storage_errors
from ..._native import FormatError
from .entry import FileEntry

_LONGEST_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class _Fields(NamedTuple):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


def read_header(path: str) -> dict[str, FileEntry]:
    """The file's tensors, each checked to lie whole within it."""

    def damaged(cause: str) -> FormatError:
        return FormatError(f"{path} is not a valid safetensors file: {cause}. Download it again.")

    try:
        with storage_errors(f"cannot read {path}"), open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.read(8)
            length = int.from_bytes(start, "little")
            if start == b"version ":
                raise FormatError(f"{path} is a Git LFS pointer. Fetch the file with git lfs pull.")
            if length > min(size - 8, _LONGEST_HEADER_BYTES):
                raise damaged("its header is longer than the file or the format allows")
            header = json.loads(file.read(length))
    except (ValueError, RecursionError):
        raise damaged("its header is not JSON") from None
    if not isinstance(header, dict):
        raise damaged("its header is not a JSON object")

    header.pop("__metadata__", None)
    spans = []
    entries = {}
    for name, fields in header.items():
        try:
            kind, shape, (begin, end) = schema.parse(_Fields, fields)
            if len(shape) > 64 or not all(0 <= n < 2**63 for n in (*shape, begin, end)):
                raise ValueError
        except ValueError:
            raise damaged(f"the entry for {name} is malformed") from None
        if kind not in _DTYPES:
            raise FormatError(f"{name} in {path} has the unsupported dtype {kind}")
        if end - begin != math.prod(shape) * _DTYPES[kind].itemsize:
            raise damaged(f"the size of {name} does not match its shape")
        spans.append((begin, end, name))
        entries[name] = FileEntry(path, 8 + length + begin, tuple(shape), _DTYPES[kind])
    reached = 0
    for begin, end, name in sorted(spans):
        if begin != reached:
            raise damaged(f"{name} does not start where the tensor before it ends")
        if 8 + length + end > size:
            raise damaged(f"it ends before {name} does")
        reached = end
    return entries
