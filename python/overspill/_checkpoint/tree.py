"""Nested Python values as JSON, with their tensors kept apart. Nothing is pickled."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch

from .._native import Error

DEEPEST = 32


def encode(
    value: Any, path: str, index_of: Callable[[str, torch.Tensor], int], depth: int = 0
) -> Any:
    """Whatever JSON would not give back as it was becomes an object with one key, its kind."""
    if depth > DEEPEST:
        raise Error(f"cannot save {path[:80]}: it is nested more than {DEEPEST} deep")

    def inner(item: Any, key: Any) -> Any:
        return encode(item, f"{path}[{key!r}]", index_of, depth + 1)

    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, torch.Tensor):
        return {"tensor": index_of(path, value)}
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc" and value.dtype.isnative:
        return {"array": index_of(path, torch.from_numpy(value.copy()))}
    if isinstance(value, list | tuple):
        items = [inner(item, position) for position, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [[inner(key, key), inner(item, key)] for key, item in value.items()]}
    raise Error(
        f"cannot save {path}, which is a {type(value).__name__}. A checkpoint holds numbers, text, "
        "bytes, tensors, arrays, lists, tuples and dicts; for an object, pass its state_dict()."
    )


def decode(value: Any, tensor_at: Callable[[int], Any], depth: int = 0) -> Any:
    """Raises ValueError or TypeError if `encode` did not make it."""
    if depth > DEEPEST:
        raise ValueError(f"values are nested more than {DEEPEST} deep")

    def inner(item: Any) -> Any:
        return decode(item, tensor_at, depth + 1)

    match value:
        case list():
            return [inner(item) for item in value]
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return bytes.fromhex(text)
        case {"tensor": int(index)}:
            return tensor_at(index)
        case {"array": int(index)}:
            return tensor_at(index).numpy()
        case {"tuple": list(items)}:
            return tuple(map(inner, items))
        case {"dict": list(pairs)}:
            return {inner(key): inner(item) for key, item in pairs}
        case dict():
            raise ValueError("a value is of an unknown kind")
    return value
