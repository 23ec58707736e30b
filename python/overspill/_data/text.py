"""Reading a file as text, gzipped or not and with any line ends, a little at a time."""

import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from .._native import FormatError
from .file_rows import MOST_CHARACTERS, too_long

_BLOCK_CHARACTERS = 1 << 16
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{path}: this gzip file is damaged or cut short: {error}") from None
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from None


def first_bytes(path: Path) -> bytes:
    with opened(path) as file:
        return file.read(4)


def read_blocks(path: Path) -> Iterator[str]:
    return _read(path, lambda file: file.read(_BLOCK_CHARACTERS))


def read_lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(_read(path, lambda file: file.readline(MOST_CHARACTERS + 1)), 1):
        if len(line) > MOST_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield line


def _read(path: Path, take: Callable[[TextIO], str]) -> Iterator[str]:
    encoding = json.detect_encoding(first_bytes(path))  # It knows every byte-order mark.
    family = "-".join(encoding.upper().split("-")[:2])
    complaint = f"this is not {family} text. Save it as UTF-8."
    # Both handlers turn what is broken into surrogates, whose line can then be told.
    errors = "surrogateescape" if family == "UTF-8" else "surrogatepass"
    line = 1
    try:
        with opened(path) as raw, io.TextIOWrapper(raw, encoding, errors) as file:
            while text := take(file):
                if broken := _NOT_TEXT.search(text):
                    line += text.count("\n", 0, broken.start())
                    nul = " It has a NUL character." * (broken[0] == "\0")
                    raise FormatError(f"{path}, line {line}: {complaint}{nul}")
                line += text.count("\n")
                yield text
    except UnicodeError:
        raise FormatError(f"{path}, line {line} or later: {complaint}") from None
