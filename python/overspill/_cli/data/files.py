"""Reading the examples in a data file of any format."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ..._native import FormatError
from .examples import Document, Example, in_pieces
from .fields import Fields
from .json_records import read_json, starts_as_json
from .parquet_records import read_parquet
from .records import Tally
from .table_records import read_table, starts_as_table
from .text import first_bytes, read_blocks

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_UNREAD_SUFFIXES = {".gz", ".zst", ".zip", ".xls", ".xlsx", ".pdf", ".docx"}


def read_examples(path: Path, text_field: str | None, tally: Tally) -> Iterator[Example]:
    """A text file is one document. In the other formats, each row is an example."""
    suffix, wanted = path.suffix.lower(), Fields(text_field)
    if suffix in _UNREAD_SUFFIXES:
        raise FormatError(
            f"{path}: {suffix} files are not supported. Give text, JSON, CSV, TSV or Parquet."
        )
    if suffix == ".parquet" or first_bytes(path) == b"PAR1":
        records = read_parquet(path, wanted)
    elif suffix in _JSON_SUFFIXES or starts_as_json(path, wanted.may_use):
        records = read_json(path)
    elif suffix in _TABLE_SUFFIXES or text_field is not None or starts_as_table(path, wanted):
        records = read_table(path, wanted, tally)
    else:
        if any(block.strip() for block in read_blocks(path)):
            yield Document(str(path), in_pieces(_without_outer_newlines(read_blocks(path))))
        return
    for record in records:
        yield wanted.example(record, tally)


def _without_outer_newlines(blocks: Iterable[str]) -> Iterator[str]:
    held = None  # The count of newlines since the last text, once there has been any.
    for block in blocks:
        block = block.lstrip("\n") if held is None else block
        if text := block.rstrip("\n"):
            yield "\n" * (held or 0) + text
            held = 0
        if held is not None:
            held += len(block) - len(text)
