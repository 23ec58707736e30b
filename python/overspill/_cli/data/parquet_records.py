"""Reading Parquet, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path

from ..._native import FormatError
from ..extras import require
from .fields import Fields
from .records import Record

_ROWS_AT_A_TIME = 256
_BUFFER_BYTES = 1 << 20  # Without one, a whole row group is read at once.


def read_parquet(path: Path, wanted: Fields) -> Iterator[Record]:
    arrow = require("pyarrow", "parquet", f"reading {path}")
    parquet = require("pyarrow.parquet", "parquet", f"reading {path}")
    number = 0
    try:
        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not wanted.are_among(names):
                raise wanted.missing(str(path), names)
            columns = [name for name in names if wanted.may_use(name)]
            if len(set(columns)) < len(columns):
                raise FormatError(f"{path}: two of its columns have the same name. Remove one.")
            for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=columns, use_threads=False):
                for fields in batch.to_pylist():
                    number += 1
                    yield Record(f"{path}, row {number}", fields)
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        where = f"{path}, after row {number}" if number else path
        raise FormatError(f"{where}: cannot read this as Parquet: {error}") from None
