"""Getting a row's values by name, in any letter case, with a clear error for the wrong type."""

import json
import re
from collections.abc import Iterable
from typing import Any

from .._native import FormatError
from .file_rows import Repeated, folded
from .json_rows import parse_cell

_OPENS_OBJECT = re.compile(r"\s*\[?\s*\{")
_NAMES_ROLE = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model)["']""", re.IGNORECASE
)


class RowValues:
    def __init__(self, fields: dict[str, Any], where: str, is_from_table: bool = False) -> None:
        self._is_from_table = is_from_table
        self.fields = fields
        self.where = where
        self._spellings: dict[str, list[str]] = {}
        for name in fields:
            self._spellings.setdefault(folded(name), []).append(name)

    def has(self, name: str) -> bool:
        return folded(name) in self._spellings

    def is_filled(self, name: str) -> bool:
        return not all(is_empty(self.fields[key]) for key in self._spellings.get(folded(name), ()))

    def first_filled(self, names: Iterable[str]) -> str | None:
        return next(filter(self.is_filled, names), None)

    def holds_messages(self, name: str) -> bool:
        value = self.get(name)
        if self._is_from_table:
            return bool(_OPENS_OBJECT.match(value or "") and _NAMES_ROLE.search(value))
        return isinstance(value, list | dict)

    def get(self, name: str) -> Any:
        keys = [name] if name in self.fields else self._spellings.get(folded(name), [])
        if len(keys) > 1 or (keys and isinstance(self.fields[keys[0]], Repeated)):
            raise self.error(f'"{name}" is given more than once. Remove all but one.')
        return self.fields[keys[0]] if keys else None

    def text(self, name: str) -> str:
        value = self.get(name)
        if not self.has(name):
            raise self.error(f'there is no "{name}" field')
        if not is_text(value):
            raise self.error(f'"{name}" is {shown(value)}, which is not text. Give it as a string.')
        return str(value)

    def text_or_number(self, name: str) -> str:
        """A whole number is written in only one way, so it reads as it would from a table."""
        value = self.get(name)
        return str(value) if type(value) is int else self.text(name)

    def optional_text(self, name: str) -> str:
        return "" if self.get(name) is None else self.text_or_number(name)

    def items(self, name: str) -> list[Any]:
        """A list, which is empty if the field is absent."""
        value = self.get(name)
        if isinstance(value, str):
            value = parse_cell(value, self.where, name) if value.strip() else None
        if not isinstance(value, list | None):
            raise self.error(f'"{name}" is {shown(value)}, which is not a list')
        return value or []

    def error(self, cause: str) -> FormatError:
        return FormatError(f"{self.where}: {cause}")


def is_empty(value: Any) -> bool:
    """Tables have no way to leave a field out, so there it is empty or null."""
    return value in (None, "", [], {}, "[]")


def is_text(value: Any) -> bool:
    """JSON can also spell half of a character, which no tokenizer takes."""
    try:
        return isinstance(value, str) and (value.isascii() or bool(value.encode()))
    except UnicodeEncodeError:
        return False


def shown(value: Any) -> str:
    return json.dumps(value, default=str)[:40]
