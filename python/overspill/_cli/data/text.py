"""Reading a file as text, whatever its byte-order mark and line ends, a little at a time."""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from ..._native import FormatError
from .records import MOST_CHARACTERS, too_long

_BLOCK_CHARACTERS = 1 << 16
# UTF-32's marks come first, since one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None


def read_blocks(path: Path) -> Iterator[str]:
    return _read(path, lambda file: file.read(_BLOCK_CHARACTERS))


def read_lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(_read(path, lambda file: file.readline(MOST_CHARACTERS + 1)), 1):
        if len(line) > MOST_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield line


def _read(path: Path, take: Callable[[TextIO], str]) -> Iterator[str]:
    start = first_bytes(path)
    wide = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    # Both handlers turn what is broken into surrogates, whose line can then be told.
    errors = "surrogatepass" if wide else "surrogateescape"
    complaint = f"this is not {(wide or 'utf-8').upper()} text. Save it as UTF-8."
    line = 1
    try:
        with path.open(encoding=wide or "utf-8-sig", errors=errors) as file:
            while text := take(file):
                if broken := _NOT_TEXT.search(text):
                    line += text.count("\n", 0, broken.start())
                    nul = " It has a NUL character." * (broken[0] == "\0")
                    raise FormatError(f"{path}, line {line}: {complaint}{nul}")
                line += text.count("\n")
                yield text
    except UnicodeError:
        raise FormatError(f"{path}, line {line} or later: {complaint}") from None
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
