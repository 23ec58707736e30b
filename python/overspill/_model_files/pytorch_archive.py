"""Reading where the tensors are in a pytorch_model.bin, without running any code from it."""

import os
import warnings
import zipfile

import torch

from .. import _torch_private as private
from .._native import FormatError
from .safetensors import Entry


def read_archive(path: str) -> dict[str, Entry]:
    remedy = "Download it again, or convert it with transformers' save_pretrained."
    if not zipfile.is_zipfile(path):
        raise FormatError(f"{path} is damaged, or in the format of PyTorch before 1.6. {remedy}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensors = private.load_shapes(path)
    except Exception as error:  # The zip reader, the unpickler and each rebuilder have their own.
        raise FormatError(f"{path} is damaged, or holds more than weights. {remedy}") from error
    if not isinstance(tensors, dict):
        raise FormatError(f"{path} does not hold a state dict. {remedy}")

    entries = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        start = private.offset_in_file(tensor)
        if start + tensor.untyped_storage().nbytes() > os.path.getsize(path):
            raise FormatError(f"{path} ends before {name} does. {remedy}")
        offset = start + int(tensor.storage_offset()) * tensor.element_size()
        strides = None if tensor.is_contiguous() else tensor.stride()
        entries[name] = Entry(path, offset, tuple(tensor.shape), tensor.dtype, strides)
    return entries
