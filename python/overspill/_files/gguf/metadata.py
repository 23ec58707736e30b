"""A GGUF file's metadata, with each value checked as it is taken."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._native import FormatError
from .header import Gguf

REQUIRED: Any = object()


class Metadata:
    """The keys that start with `prefix`. One that is absent gives its default."""

    def __init__(self, gguf: Gguf, prefix: str) -> None:
        self._gguf = gguf
        self._prefix = prefix

    def has(self, key: str) -> bool:
        return self._prefix + key in self._gguf.metadata

    def names(self) -> list[str]:
        keys = (key for key in self._gguf.metadata if key.startswith(self._prefix))
        return [key.removeprefix(self._prefix) for key in keys]

    def whole(
        self, key: str, default: Any = REQUIRED, least: int = 1, most: int = 2**31 - 1
    ) -> Any:
        """Some are given once for each layer, and the layers must then agree."""

        def is_right(value: Any) -> bool:
            values = value if isinstance(value, list) and value else [value]
            first = values[0]
            return type(first) is int and least <= first <= most and set(values) == {first}

        value = self._take(key, default, f"one whole number from {least:,} to {most:,}", is_right)
        return value[0] if isinstance(value, list) else value

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        """As it was written before it was rounded to 32 bits, such as 1e-05."""

        def is_right(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < 2**127

        value = self._take(key, default, "a finite number that is not negative", is_right)
        return None if value is None else float(str(np.float32(value)))

    def positive(self, key: str, default: Any = REQUIRED) -> Any:
        if (value := self.number(key, default)) == 0:
            raise self.wrong(key, "more than 0")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._take(key, default, "true or false", lambda value: value in (0, 1)))

    def text(self, key: str, default: Any = REQUIRED) -> Any:
        return self._take(key, default, "text", lambda value: isinstance(value, str))

    def each(self, key: str, kind: type, default: Any = REQUIRED, count: int | None = None) -> Any:
        def is_right(value: Any) -> bool:
            return (
                isinstance(value, list)
                and count in (None, len(value))
                and all(type(item) is kind for item in value)
                and not (kind is float and any(map(math.isnan, value)))
            )

        items = {str: "strings", int: "whole numbers", float: "numbers", bool: "flags"}[kind]
        wanted = f"a list of {items}" if count is None else f"a list of {count:,} {items}"
        return self._take(key, default, wanted, is_right)

    def wrong(self, key: str, wanted: str) -> FormatError:
        return FormatError(f"{self._quote(key)}, and it must be {wanted}")

    def unsupported(self, key: str, supported: str = "") -> FormatError:
        others = f". It supports {supported}." if supported else ""
        return FormatError(f"{self._quote(key)}, which overspill does not support{others}")

    def _quote(self, key: str) -> str:
        value = self._gguf.metadata.get(self._prefix + key)
        is_long = isinstance(value, list) and len(value) > 8
        shown = f"a list of {len(value or ()):,}" if is_long else f"{value!r:.60}"
        return f"{self._gguf.name} gives {self._prefix}{key:.80} as {shown}"

    def _take(self, key: str, default: Any, wanted: str, is_right: Callable[[Any], bool]) -> Any:
        value = self._gguf.metadata.get(self._prefix + key)
        if value is None and default is REQUIRED:
            raise FormatError(f"{self._gguf.name} has no {self._prefix}{key} in its metadata")
        if value is not None and not is_right(value):
            raise self.wrong(key, wanted)
        return default if value is None else value
