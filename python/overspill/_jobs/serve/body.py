"""A request's JSON, of which every field must be taken or refused."""

import json
import math
from collections.abc import Collection, Iterable
from typing import Any

from ..._data.file_rows import MOST_NESTING, check_nesting
from ..._data.values import shown
from ..._native import FormatError
from .errors import ApiError

_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


class Body:
    """A field that is null counts as absent."""

    def __init__(self, fields: Any, path: str = "") -> None:
        """`path` is its place in the request, if it is nested."""
        if not isinstance(fields, dict):
            raise ApiError(f"{path or 'the body'} must be a JSON object", path or None)
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> "Body":
        try:
            fields = json.loads(raw, object_pairs_hook=_without_repeats, parse_constant=_no_number)
            check_nesting(fields if isinstance(fields, dict) else {}, "")
        except (RecursionError, FormatError):
            raise ApiError(f"the body is nested deeper than {MOST_NESTING} levels") from None
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        return cls(fields)

    def take(self, name: str, kind: type = object, is_required: bool = False) -> Any:
        value = self._fields.pop(name, None)
        if value is None and is_required:
            raise self.error(name, "is required")
        if value is not None and not isinstance(value, kind):
            raise self.error(name, f"must be {_KINDS[kind]}, and is {shown(value)}")
        return value

    def number(self, name: str, least: float, most: float) -> float | None:
        value = self.take(name)
        if value is not None and not (type(value) in (int, float) and least <= value <= most):
            raise self.error(name, f"must be from {least} to {most}, and is {shown(value)}")
        return None if value is None else float(value)

    def whole(self, name: str, least: int, most: int) -> int | None:
        value = self.take(name)
        if type(value) is float and math.isfinite(value) and value.is_integer():
            value = int(value)
        if value is not None and not (type(value) is int and least <= value <= most):
            bounds = f"from {least:,} to {most:,}"
            raise self.error(name, f"must be a whole number {bounds}, and is {shown(value)}")
        return None if value is None else int(value)

    def only(self, name: str, *allowed: Any) -> Any:
        """For a field of which other values would change the answer in a way that is not built."""
        value = self.take(name)
        if value is not None and value not in allowed:
            options = " or ".join(map(json.dumps, allowed))
            raise self.error(name, f"can only be {options} here", "unsupported_value")
        return value

    def check_nothing_is_left(self, harmless: Collection[str] = ()) -> None:
        for name in (name for name in self._fields if name not in harmless):
            raise self.error(name[:80], "is not supported. Remove it.", "unsupported_parameter")

    def error(self, name: str, cause: str, code: str | None = None) -> ApiError:
        return ApiError(f'"{self._prefix}{name}" {cause}', self._prefix + name, code=code)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the key {shown(name)} is given twice")
        fields[name] = value
    return fields


def _no_number(word: str) -> None:
    raise ValueError(f"{word} is not a number")
