"""Reading JSON Lines and JSON arrays, one object at a time."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._native import FormatError
from .file_rows import MOST_CHARACTERS, FileRow, check_nesting, fields_of, too_deep, too_long
from .text import read_blocks

_DECODER = json.JSONDecoder(object_pairs_hook=fields_of)
# Files that were joined have byte-order marks in the middle.
_BLANK = re.compile("[\\s\ufeff]*")
_FIRST_KEY = re.compile(r'\s*\[?\s*\{\s*"(\w+)"\s*:')
_LONGEST_ATOM = 16  # A failure this near the end of the text may be a word or escape cut short.


def read_json_rows(path: Path) -> Iterator[FileRow]:
    cursor = _Cursor(path)
    while cursor.peek():
        if cursor.peek() == "[":
            yield from _elements(cursor)
        else:
            yield cursor.row()


def starts_as_json(path: Path, may_use: Callable[[str], bool]) -> bool:
    """Whether it opens with an array of objects, a line that is one, or a field to train on."""
    if (key := _FIRST_KEY.match(next(read_blocks(path), ""))) and may_use(key[1]):
        return True
    cursor = _Cursor(path)
    try:
        if cursor.take("["):
            return bool(cursor.row().fields) and cursor.peek() in (",", "]")
        first = cursor.row()
        return cursor.where == first.where and (not cursor.peek() or cursor.where != first.where)
    except FormatError:
        return False


def parse_cell(text: str, where: str, name: str) -> Any:
    """A list or object that a table holds as JSON."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        raise FormatError(f'{where}: "{name}" should hold JSON, but does not: {error}') from None
    check_nesting([value], where)
    return value


def _elements(cursor: "_Cursor") -> Iterator[FileRow]:
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise FormatError(f"{cursor.where}: the array is never closed. Is the file cut short?")
        yield cursor.row()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise FormatError(f"{cursor.where}: expected a comma or ] after an object in the array")


class _Cursor:
    """A position in a file, with only the text around it in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._blocks = read_blocks(path)
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Moves to the next character that is not blank, and returns it, or "" at the end."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            assert blank is not None
            self._move_to(blank.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def row(self) -> FileRow:
        is_nested = self.peek() in ("{", "[")
        where = self.where
        value, end = self._value() if is_nested else (None, 0)
        if not isinstance(value, dict):
            raise FormatError(
                f'{where}: expected one JSON object for each row, like {{"text": "..."}}'
            )
        if end - self._at > MOST_CHARACTERS:
            raise too_long(where)
        check_nesting(value, where)
        self._move_to(end)
        return FileRow(where, value)

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise too_deep(self.where) from None
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - _LONGEST_ATOM
                if near_end or error.msg.startswith("Unterminated"):
                    if len(self._text) - self._at > MOST_CHARACTERS:
                        raise too_long(self.where) from None
                    if self._read_more():
                        continue
                raise self._broken(error) from None
            except ValueError:
                raise FormatError(f"{self.where}: a number here has too many digits") from None

    def _broken(self, error: json.JSONDecodeError) -> FormatError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        before = self._text[max(self._at, error.pos - 30) : error.pos]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if self._text.startswith("\n", error.pos):
            cause = "A string is not closed before the line ends"
        return FormatError(
            f"{self.where}: expected one JSON object for each row, and this one is broken. "
            f"{cause}, on line {line} after {before!r}"
        )

    def _move_to(self, index: int) -> None:
        self._line += self._text.count("\n", self._at, index)
        self._at = index

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long row is parsed only a few times."""
        parts = [self._text[self._at :]]
        wanted = len(parts[0])
        for block in self._blocks:
            parts.append(block)
            if (wanted := wanted - len(block)) <= 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1
