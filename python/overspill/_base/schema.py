"""Checking what a file holds against the annotations of the type that is to hold it."""

import functools
import inspect
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

_Kind = TypeVar("_Kind")


def parse(kind: type[_Kind], value: Any) -> _Kind:
    """A named tuple or dataclass, from what `json.loads` gave. A ValueError names the wrong field.

    Its fields may be such types too, or plain values, lists, dicts, `X | None` and `Any`. Keys that
    it lacks are passed over.
    """
    parsed: _Kind = _parse(kind, value, "its content")
    return parsed


def _parse(kind: Any, value: Any, name: str) -> Any:
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    container, inner = typing.get_origin(kind), typing.get_args(kind)
    if container in (types.UnionType, typing.Union):
        return None if value is None else _parse(inner[0], value, name)
    if container is list and isinstance(value, list):
        return [_parse(inner[0], each, name) for each in value]
    if container is dict and isinstance(value, dict):
        return {key: _parse(inner[1], each, f'"{key}"') for key, each in value.items()}
    if container is None and isinstance(value, dict) and inspect.get_annotations(kind):
        kinds, required = _fields_of(kind)
        for key in sorted(required - value.keys()):
            raise ValueError(f'"{key}" is missing')
        return kind(**{k: _parse(kinds[k], value[k], f'"{k}"') for k in kinds if k in value})
    raise ValueError(f"{name} is malformed")


@functools.cache
def _fields_of(kind: type) -> tuple[Mapping[str, Any], set[str]]:
    """Their types, and those that have no default."""
    fields = inspect.signature(kind).parameters.values()
    return typing.get_type_hints(kind), {each.name for each in fields if each.default is each.empty}
