"""Reading the documents in a text or JSON Lines file."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._native import FormatError

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_UNREAD_SUFFIXES = {".csv", ".tsv", ".parquet", ".gz", ".zip", ".xlsx", ".pdf", ".docx"}
# UTF-32's marks come first, since one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_documents(path: Path, text_field: str | None) -> Iterator[str]:
    """A text file is one document. In JSON Lines, each line that is not blank holds one."""
    suffix = path.suffix.lower()
    if suffix in _UNREAD_SUFFIXES:
        raise FormatError(f"{path}: {suffix} files are not supported. Give text or JSON Lines.")
    if suffix in _JSON_SUFFIXES or text_field is not None or _starts_with_record(path):
        for number, line in _lines(path):
            if line.strip():
                yield _text_of(line, text_field or "text", f"{path}, line {number}")
    else:
        yield "".join(line for _, line in _lines(path)).strip("\n")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, whatever the file's byte-order mark and line ends."""
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        encoding = next(
            (name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig"
        )
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line or not _is_unicode(line):
                    raise FormatError(
                        f"{path}, line {number}: this is not UTF-8 text. Save it as UTF-8."
                    )
                yield number, line
    except UnicodeError:
        raise FormatError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from None
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _starts_with_record(path: Path) -> bool:
    first = next((line for _, line in _lines(path) if line.strip()), "")
    return isinstance(_parse(first), dict)


def _text_of(line: str, field: str, where: str) -> str:
    record = _parse(line)
    if not isinstance(record, dict):
        raise FormatError(
            f'{where}: expected one JSON object on each line, like {{"{field}": "..."}}'
        )
    keys = [field] if field in record else [k for k in record if k.strip().lower() == field.lower()]
    if len(keys) != 1:
        present = ", ".join(map(json.dumps, record)) or "an empty object"
        raise FormatError(
            f'{where}: there is no "{field}" field, only {present}. '
            "Name the one to train on with --text-field."
        )
    text = record[keys[0]]
    if not isinstance(text, str) or not _is_unicode(text):
        raise FormatError(
            f'{where}: "{keys[0]}" is {json.dumps(text)[:40]}, which is not text. '
            "Give each example as one string."
        )
    return text
