"""Reading the examples in data files of any format."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from .._native import FormatError
from .examples import Document, Example, in_pieces
from .fields import Fields
from .file_rows import FileRow, Tally, Wanted
from .json_rows import read_json_rows, starts_as_json
from .parquet_rows import read_parquet
from .paths import JSON_SUFFIXES, TABLE_SUFFIXES, suffix_of
from .settings import FieldSettings
from .table_rows import read_table, starts_as_table
from .text import first_bytes, read_blocks

_UNREAD_SUFFIXES = {
    *(".zst", ".zip", ".bz2", ".xz", ".7z", ".tar", ".tgz"),
    *(".arrow", ".xls", ".xlsx", ".pdf", ".docx"),
}


def read_examples(paths: Iterable[Path], fields: FieldSettings, tally: Tally) -> Iterator[Example]:
    """A text file is one document. In the other formats, each row is an example."""
    for path in paths:
        yield from _read_file(path, fields, tally)


def read_rows(path: Path, wanted: Wanted, is_named: bool, tally: Tally) -> Iterator[FileRow] | None:
    """None for a text file. `is_named` says that the user named fields, so it must have some."""
    suffix = suffix_of(path)
    if suffix in _UNREAD_SUFFIXES:
        raise FormatError(
            f"{path}: {suffix} files are not supported. Give text, JSON, CSV, TSV or Parquet."
        )
    if suffix == ".parquet" or first_bytes(path) == b"PAR1":
        return read_parquet(path, wanted)
    if suffix in JSON_SUFFIXES or starts_as_json(path, wanted.may_use):
        return read_json_rows(path)
    if suffix in TABLE_SUFFIXES or is_named or starts_as_table(path, wanted):
        return read_table(path, wanted, tally)
    return None


def _read_file(path: Path, fields: FieldSettings, tally: Tally) -> Iterator[Example]:
    wanted = Fields(fields)
    if (rows := read_rows(path, wanted, bool(fields.named_fields), tally)) is not None:
        yield from filter(None, (wanted.example(row, tally) for row in rows))
    elif any(block.strip() for block in read_blocks(path)):
        yield Document(str(path), in_pieces(_without_outer_newlines(read_blocks(path))))


def _without_outer_newlines(blocks: Iterable[str]) -> Iterator[str]:
    held = None  # The count of newlines since the last text, once there has been any.
    for block in blocks:
        block = block.lstrip("\n") if held is None else block
        if text := block.rstrip("\n"):
            yield "\n" * (held or 0) + text
            held = 0
        if held is not None:
            held += len(block) - len(text)
