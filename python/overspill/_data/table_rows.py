"""Reading CSV and TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._native import FormatError
from .file_rows import MOST_CHARACTERS, FileRow, Tally, Wanted, fields_of, folded, too_long
from .text import read_blocks, read_lines

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # With one column, a comma is part of the text.
_MOST_TITLE_LINES = 20
_PLAIN_NAME = re.compile(r" ?([^\W\d][\w.-]*)? ?")


class _Header(NamedTuple):
    line: int
    names: list[str]
    separator: str


def read_table(path: Path, wanted: Wanted, tally: Tally) -> Iterator[FileRow]:
    """The header is the first line that names the wanted fields."""
    csv.field_size_limit(MOST_CHARACTERS)
    header = _find_header(path, wanted, tally)
    if header is None:
        return
    width = len(header.names)
    reader = csv.reader(
        # Files that were joined have byte-order marks in the middle.
        (
            line.removeprefix("\ufeff")
            for line in itertools.islice(read_lines(path), header.line, None)
        ),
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
        if list(map(folded, cells)) == list(map(folded, names)):
            tally.add("Left out {} rows that repeat the header", where)
        elif any(names[len(cells) :]) or _has_stray_cell(cells, names):
            raise FormatError(
                f"{where}: this row has {len(cells)} cells, which do not match the header's "
                f"{sum(map(bool, names))} names. Put a cell in quotes if it holds "
                f"{header.separator!r} or a line break."
            )
        elif header.separator == "\t" and _may_be_several_rows(cells):
            raise FormatError(
                f"{where}: a quote here joins several lines that each look like a row. If quotes "
                "are only text in this file, save it as CSV or JSON Lines."
            )
        else:
            yield FileRow(where, fields_of(zip(names, cells, strict=False)), is_from_table=True)


def starts_as_table(path: Path, wanted: Wanted) -> bool:
    """Whether its first line is a header of several columns, as in Excel's Unicode text."""
    line = next(read_blocks(path), "").lstrip("\n").partition("\n")[0]
    header = _as_header(1, line, wanted)
    return header is not None and _is_plain(header)


def _may_be_several_rows(cells: list[str]) -> bool:
    """Many programs write TSV with no quoting at all."""
    lines = "\t".join(cells).split("\n")
    return (
        len(lines) > 1
        and len(cells) > 1
        and all(line.count("\t") == len(cells) - 1 for line in lines)
    )


def _has_stray_cell(cells: list[str], names: list[str]) -> bool:
    """Text beyond the last named column is the sign of a separator that was not quoted."""
    named = max(index for index, name in enumerate(names) if name) + 1
    return any(cell.strip() for cell in cells[named:])


def _find_header(path: Path, wanted: Wanted, tally: Tally) -> _Header | None:
    """None if the file is blank."""
    filled = (pair for pair in enumerate(read_lines(path), 1) if pair[1].strip(_SEPARATORS + " \n"))
    lines = list(itertools.islice(filled, _MOST_TITLE_LINES + 1))
    for position, (number, line) in enumerate(lines):
        header = _as_header(number, line, wanted)
        if header is None or _is_title(header, lines[position + 1 : position + 2], wanted):
            continue
        for title, _ in lines[:position]:
            tally.add("Left out {} lines above the header", f"{path}, line {title}")
        return header
    if lines:
        raise wanted.missing(
            f"{path}, line {lines[0][0]} (the header)", _readings(*lines[0])[0].names
        )
    return None


def _readings(number: int, line: str) -> list[_Header]:
    """With each separator, the most columns first."""
    readings = (_Header(number, _cells(line, each), each) for each in _SEPARATORS)
    return sorted(readings, key=lambda reading: -len(reading.names))


def _as_header(number: int, line: str, wanted: Wanted) -> _Header | None:
    return next((each for each in _readings(number, line) if wanted.are_among(each.names)), None)


def _is_plain(header: _Header) -> bool:
    return sum(map(bool, header.names)) > 1 and all(map(_PLAIN_NAME.fullmatch, header.names))


def _is_title(header: _Header, following: list[tuple[int, str]], wanted: Wanted) -> bool:
    """A title can name a field by chance. The real header then follows it."""
    others = (_as_header(*line, wanted) for line in following)
    return not _is_plain(header) and any(other and _is_plain(other) for other in others)


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator))
    # After a space, a quote is not taken as one.
    return [cell.replace('"', "") for cell in cells]
