"""Reading Parquet, a few rows at a time, as the values that JSON would hold."""

import datetime
import decimal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._base.extras import require
from .._native import FormatError
from .file_rows import FileRow, Wanted
from .text import opened
from .tools import read_tools, required_arguments
from .values import RowValues

_ROWS_AT_A_TIME = 256
_BUFFER_BYTES = 1 << 20  # Without one, a whole row group is read at once.
_RENDERED_AS_JSON = {"arguments", "parameters"}
_NULL = object()  # A null that the row is known to have had.


def read_parquet(path: Path, wanted: Wanted) -> Iterator[FileRow]:
    arrow = require("pyarrow", "parquet", f"reading {path}")
    parquet = require("pyarrow.parquet", "parquet", f"reading {path}")
    number = 0
    try:
        with opened(path) as raw:
            file = parquet.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            names = file.schema_arrow.names
            if not wanted.are_among(names):
                raise wanted.missing(str(path), names)
            columns = [name for name in names if wanted.may_use(name)]
            if len(set(columns)) < len(columns):
                raise FormatError(f"{path}: two of its columns have the same name. Remove one.")
            for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=columns, use_threads=False):
                kinds = {field.name: field.type for field in batch.schema}
                for fields in batch.to_pylist():
                    number += 1
                    where = f"{path}, row {number}"
                    yield _row(fields, kinds, where)
    except (arrow.ArrowException, UnicodeError) as error:
        where = f"{path}, after row {number}" if number else str(path)
        raise FormatError(f"{where}: cannot read this as Parquet: {error}") from None


def _row(fields: dict[str, Any], kinds: dict[str, Any], where: str) -> FileRow:
    def converted() -> FileRow:
        return FileRow(where, {n: _plain(v, kinds[n], where) for n, v in fields.items()})

    row = converted()
    calls = [call for call in _calls_in(fields) if None in call["arguments"].values()]
    if not calls:
        return row
    # A null argument is the row's own, and not another row's, if the tool requires it.
    tools = read_tools(RowValues(row.fields, where)) or []
    for call in calls:
        arguments, required = call["arguments"], required_arguments(tools, call.get("name"))
        arguments |= {n: _NULL for n, value in arguments.items() if value is None and n in required}
    return converted()


def _calls_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and isinstance(value.get("arguments"), dict):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _calls_in(inner)


def _plain(value: Any, kind: Any, where: str, is_json: bool = False) -> Any:
    """`kind` is its Arrow type. `is_json` says that the model will see it spelled out."""
    if value is _NULL:
        return None
    if isinstance(value, dict):
        return _struct(value, kind, where, is_json)
    if isinstance(value, list) and hasattr(kind, "item_type"):  # A map.
        return {key: _plain(inner, kind.item_type, where, is_json) for key, inner in value}
    if isinstance(value, list):
        return [_plain(inner, kind.value_type, where, is_json) for inner in value]
    if isinstance(value, decimal.Decimal):
        return float(value)
    if is_json and isinstance(value, datetime.datetime | datetime.time | bytes):
        raise _unspellable(where, f"how the {type(value).__name__} {value!s:.30} was written")
    return value.isoformat() if isinstance(value, datetime.date) else value


def _struct(value: dict[str, Any], kind: Any, where: str, is_json: bool) -> dict[str, Any]:
    """Parquet gives each object the keys of all others in its column, as nulls."""
    kinds = {field.name: field.type for field in kind}
    # A key that is null in every row cannot have come from another.
    meant = [key for key in value if is_json and str(kinds[key]) == "null"]
    if meant and len(meant) < list(value.values()).count(None):
        raise _unspellable(where, f'whether this row had "{meant[0]}": null')
    return {
        key: _plain(inner, kinds[key], where, is_json or key in _RENDERED_AS_JSON)
        for key, inner in value.items()
        if inner is not None or key in meant
    }


def _unspellable(where: str, doubt: str) -> FormatError:
    return FormatError(
        f"{where}: Parquet does not keep {doubt}. Store tools and their arguments as JSON text, "
        "or give the data as JSON Lines."
    )
