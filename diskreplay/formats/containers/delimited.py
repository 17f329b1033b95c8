"""The cells of CSV files as text, whatever their separator and whatever stands above the header."""

import csv
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.formats import limits
from diskreplay.formats.containers.arrow import pa
from diskreplay.formats.containers.text import open_text

_SEPARATORS = ",;\t|"
_PROBED_ROWS, _BATCH_CELLS = 100, 2**17
_VALUE = re.compile(r"[-+\u2212(\[]*[.,]?\d[-+\d.,eE\s)\]]*|true|false|nan", re.IGNORECASE)
Row = tuple[int, list[str]]  # A line's number, and its cells.


class Sheet(NamedTuple):
    """The rows of some files, joined.

    Attributes:
        columns: Arrow arrays of text, by name.
        lines: each row's line in its file.
        ends: the row at which each file ends.
        skipped: whether anything stood above a header.
    """

    columns: dict[str, Any]
    files: Sequence[Path]
    lines: Array
    ends: list[int]
    skipped: bool
    separator: str

    def place(self, row: int) -> str:
        return f"{self.files[bisect_right(self.ends, row)]}, line {self.lines[row]}"


class _Header(NamedTuple):
    """The likeliest sorts last."""

    known: int
    filled: int
    line: int
    separator: str
    cells: list[str]
    is_first: bool


def read(
    files: Sequence[Path], name_of: Callable[[str], str], is_known: Callable[[str], bool]
) -> Sheet:
    """`name_of` turns a heading into a name. The header is the row with most names `is_known`."""
    limits.check_record("the text of the table", sum(file.stat().st_size for file in files))
    parts: list[dict[str, Any]] = []
    lines: list[int] = []
    ends, skipped = [], False
    for file in files:
        header = _find_header(file, lambda cell: is_known(name_of(_heading(cell))))
        parts.append(_named(file, header, _body(file, header, lines), name_of))
        if odd := parts[-1].keys() ^ parts[0].keys():
            raise UsageError(f"only one of {files[0]} and {file.name} has a column {min(odd)!r}")
        ends.append(len(lines))
        skipped |= not header.is_first
    columns = {
        name: pa().chunked_array([c for p in parts for c in p[name].chunks], "string")
        for name in parts[0]
    }
    return Sheet(columns, files, np.array(lines, np.int64), ends, skipped, header.separator)


def _rows(file: Path, separator: str, strict: bool = True) -> Iterator[Row]:
    """Those that are not blank."""
    with open_text(file) as text:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            yield from (
                (reader.line_num, row) for row in reader if "".join(row).strip(" \t\xa0\x1a")
            )
        except UnicodeError:
            raise UsageError(f"{file} is not UTF-8 text; save it as CSV UTF-8") from None
        except csv.Error as error:
            if strict:
                raise UsageError(f"{file}, line {reader.line_num}, is not CSV: {error}") from None


def _find_header(file: Path, is_known: Callable[[str], bool]) -> _Header:
    headers = []
    for separator in _SEPARATORS:
        rows = list(islice(_rows(file, separator, strict=False), _PROBED_ROWS))
        counts = [sum(bool(_VALUE.fullmatch(cell.strip())) for cell in row) for _, row in rows]
        usual = max(Counter(filter(None, counts)).items(), key=lambda p: p[::-1], default=(0, 0))[0]
        for number, ((line, row), values) in enumerate(zip(rows, counts, strict=True)):
            if 2 * values > usual:
                break
            filled = [cell for cell in row if cell.strip()]
            if len(filled) > limits.MAX_ENTRIES:
                raise UsageError(f"{file} has more than {limits.MAX_ENTRIES} columns")
            if len(filled) > 1 and not values:
                known = sum(map(is_known, filled))
                headers.append(_Header(known, len(filled), line, separator, row, not number))
    if not headers:
        raise UsageError(f"{file} has no header: a row that names two or more columns")
    return max(headers)


def _heading(cell: str) -> str:
    """NumPy starts its header with #."""
    return unicodedata.normalize("NFC", cell).strip().removeprefix("#").strip()


def _body(file: Path, header: _Header, lines: list[int]) -> list[Any]:
    """A column of text for each cell of the header. `lines` gains the number of each row."""
    width = len(header.cells)
    rows = (r for r in _rows(file, header.separator) if r[0] > header.line and r[1] != header.cells)
    chunks: list[list[Any]] = [[] for _ in range(width)]
    while batch := list(islice(rows, max(_BATCH_CELLS // width, 1))):
        for line, row in batch:
            if len(row) != width:
                _fit(row, header, f"{file}, line {line},")
            lines.append(line)
        for column, cells in zip(chunks, zip(*(row for _, row in batch), strict=True), strict=True):
            column.append(pa().array(cells, "string"))
    return [pa().chunked_array(column, "string") for column in chunks]


def _fit(row: list[str], header: _Header, where: str) -> None:
    """Only empty cells may be added or lacking at the end of a row."""
    width = len(header.cells)
    if "".join(row[width:]).strip() or "".join(header.cells[len(row) :]).strip():
        raise UsageError(
            f"{where} has {len(row)} cells, and the header has {width}: "
            f"{header.separator.join(row)[:80]!r}"
        )
    row[:] = [*row, *[""] * width][:width]


def _named(
    file: Path, header: _Header, columns: list[Any], name_of: Callable[[str], str]
) -> dict[str, Any]:
    """A column with no heading is dropped if it is empty, or only counts rows, as pandas' does."""
    named = {}
    for number, (cell, column) in enumerate(zip(header.cells, columns, strict=True), 1):
        if not (name := name_of(_heading(cell))):
            cells = [text.strip() for text in column.to_pylist()]
            if not any(cells) or cells == list(map(str, range(len(cells)))):
                continue
            if number > 1:  # As decimal commas leave, where commas also separate.
                raise UsageError(f"column {number} of {file} has values, and no name in the header")
            name = "index"
        if name in named:
            raise UsageError(f"{file} has two columns named {name!r}")
        named[name] = column
    return named
