"""Reading CSV and TSV, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..._native import FormatError
from .fields import Fields
from .records import MOST_CHARACTERS, Record, Tally, fields_of, too_long
from .text import read_lines

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # With one column, a comma is part of the text.
_MOST_TITLE_LINES = 20


class _Header(NamedTuple):
    line: int
    names: list[str]
    separator: str


def read_table(path: Path, wanted: Fields, tally: Tally) -> Iterator[Record]:
    """The header is the first line that names fields to train on."""
    csv.field_size_limit(MOST_CHARACTERS)
    header = _find_header(path, wanted, tally)
    if header is None:
        return
    width = len(header.names)
    reader = csv.reader(
        itertools.islice(read_lines(path), header.line, None),
        delimiter=header.separator if width > 1 else _NO_SEPARATOR,
        skipinitialspace=width > 1 and all(name.startswith(" ") for name in header.names[1:]),
        strict=True,
    )
    names = [name.strip() for name in header.names]
    while True:
        where = f"{path}, line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(where) from None
            raise FormatError(
                f"{where}: a quote in this row is not closed, or has text after it ({error}). "
                'Put the cell in quotes, and write each quote inside it as "".'
            ) from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        if [cell.strip("\ufeff ") for cell in cells] == names:
            tally.add("Left out {} rows that repeat the header", where)
        elif any(names[len(cells) :]) or _has_stray_cell(cells, names):
            raise FormatError(
                f"{where}: this row has {len(cells)} cells, which do not match the header's "
                f"{sum(map(bool, names))} names. Put a cell in quotes if it holds "
                f"{header.separator!r} or a line break."
            )
        else:
            yield Record(where, fields_of(zip(names, cells, strict=False)))


def _has_stray_cell(cells: list[str], names: list[str]) -> bool:
    """Text beyond the last named column is the sign of a separator that was not quoted."""
    named = max(index for index, name in enumerate(names) if name) + 1
    return any(cell.strip() for cell in cells[named:])


def _find_header(path: Path, wanted: Fields, tally: Tally) -> _Header | None:
    """None if the file is blank."""
    filled = (pair for pair in enumerate(read_lines(path), 1) if pair[1].strip(_SEPARATORS + " \n"))
    seen: list[_Header] = []
    for number, line in itertools.islice(filled, _MOST_TITLE_LINES + 1):
        readings = [_Header(number, _cells(line, each), each) for each in _SEPARATORS]
        readings.sort(key=lambda reading: -len(reading.names))
        if header := next((each for each in readings if wanted.are_among(each.names)), None):
            for title in seen:
                tally.add("Left out {} lines above the header", f"{path}, line {title.line}")
            return header
        seen.append(readings[0])
    if seen:
        raise wanted.missing(f"{path}, line {seen[0].line} (the header)", seen[0].names)
    return None


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator))
    # After a space, a quote is not taken as one.
    return [cell.replace('"', "") for cell in cells]
