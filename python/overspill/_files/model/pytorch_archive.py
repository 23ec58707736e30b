"""Reading where the tensors are in a pytorch_model.bin, without running any code from it."""

import io
import os
import struct
import warnings
import zipfile
from typing import IO, Any

import torch

from ..._native import FormatError
from ..._torch import private
from .entry import FileEntry

_REMEDY = "Download it again, or convert it with transformers' save_pretrained."
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Its signature, and the lengths of what follows it.


def read_archive(path: str) -> dict[str, FileEntry]:
    if not zipfile.is_zipfile(path):
        raise FormatError(f"{path} is damaged, or in the format of PyTorch before 1.6. {_REMEDY}")
    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            tensors, members = _outline(archive)
            if not isinstance(tensors, dict):
                raise FormatError(f"{path} does not hold a state dict. {_REMEDY}")
            return {
                name: _entry(path, file, name, tensor, members[private.offset_in_file(tensor)])
                for name, tensor in tensors.items()
                if isinstance(tensor, torch.Tensor)
            }
    except FormatError:
        raise
    except Exception as error:  # The zip reader, the unpickler and each rebuilder have their own.
        raise FormatError(f"{path} is damaged, or holds more than weights. {_REMEDY}") from error


def _outline(archive: zipfile.ZipFile) -> tuple[Any, dict[int, zipfile.ZipInfo]]:
    """The archive's object without its values, and the member for each offset that it notes.

    PyTorch works offsets out from how it would have written the file, which is wrong once any
    other program has zipped it. So it is given a copy with empty members and no promise of
    layout, whose offsets tell which member holds each tensor.
    """
    names = archive.namelist()
    pickle = min((name for name in names if name.split("/")[-1] == "data.pkl"), key=len)
    folder = pickle.removesuffix("data.pkl")
    if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") != b"little":
        raise FormatError(f"{archive.filename} is from a big-endian machine. {_REMEDY}")
    buffer: Any = io.BytesIO()
    members = {}
    with zipfile.ZipFile(buffer, "w") as copy:
        copy.writestr("copy/version", "3")
        copy.writestr("copy/data.pkl", archive.read(pickle))
        for member in archive.infolist():
            if member.filename.startswith(f"{folder}data/") and not member.is_dir():
                copy.writestr(f"copy/{member.filename.removeprefix(folder)}", "")
                members[buffer.tell()] = member
    buffer.seek(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return private.load_shapes(buffer), members


def _entry(
    path: str, file: IO[bytes], name: str, tensor: torch.Tensor, member: zipfile.ZipInfo
) -> FileEntry:
    offset = int(tensor.storage_offset()) * tensor.element_size()
    strides = None if tensor.is_contiguous() else tensor.stride()
    entry = FileEntry(path, offset, tuple(tensor.shape), tensor.dtype, strides)
    end = offset + entry.span * tensor.element_size()
    file.seek(member.header_offset)
    signature, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start = file.tell() + sum(lengths)
    if signature != b"PK\3\4" or member.flag_bits & 1:
        raise FormatError(f"{name} in {path} is damaged or encrypted. {_REMEDY}")
    if end > member.file_size or start + member.compress_size > os.path.getsize(path):
        raise FormatError(f"{path} ends before {name} does. {_REMEDY}")
    if member.compress_type == zipfile.ZIP_STORED:
        return entry._replace(offset_bytes=start + offset)
    return entry._replace(member=member.filename)
