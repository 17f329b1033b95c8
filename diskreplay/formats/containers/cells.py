"""Numbers, flags, lists and text from a CSV's cells, with a decimal point or a decimal comma."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats.containers.arrow import pa
from diskreplay.formats.containers.delimited import Sheet
from diskreplay.formats.containers.text import text_column
from diskreplay.formats.names import way_without

_TRUE = ["true", "yes", "wahr", "vrai", "verdadero", "vero"]
_FALSE = ["false", "no", "falsch", "faux", "falso"]
_SPACES = "[ \u00a0\u202f']"


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:(?:[{thousands}]\d{{3}})+|(?:{_SPACES}\d{{3}})+))"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?"
    return rf"(?i)^[-+−]?(?:{digits}|nan|inf|infinity)$"  # noqa: RUF001


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


class Cells:
    """Types columns by their values, since a spreadsheet saves 1.0 as 1."""

    def __init__(self, sheet: Sheet, names: Sequence[str]) -> None:
        self._sheet = sheet
        self._texts = {name: _pc().utf8_trim_whitespace(sheet.columns[name]) for name in names}
        self._fits = {
            name: {mark: _matching(text, pattern) for mark, pattern in _NUMBERS.items()}
            for name, text in self._texts.items()
        }
        self._mark = self._decimal_mark()

    def is_empty(self, name: str) -> bool:
        return bool(_matching(self._texts[name], "^$").all())

    def values(self, name: str, column: str, is_number: bool) -> Array:
        """`column` is what the heading `name` is, or is a part of."""
        text, fits = self._texts[name], self._fits[name][self._mark]
        if fits.all():
            return self._numbers(text)
        lowered = _pc().utf8_lower(text)
        is_true, is_false = (_among(lowered, words) for words in (_TRUE, _FALSE))
        if (is_flag := is_true | is_false | _among(text, ["0", "1"])).all():
            return is_true | _among(text, ["1"])
        if _matching(text, r"(?is)^\[[\s\[]*(?:[-+.\d]|(?:nan|inf)\b).*\]$").all():
            return self._lists(name, column)
        if 2 * (is_true | is_false).sum() > len(text):
            raise self._refusal(name, column, int(np.argmin(is_flag)), "true or false")
        if is_number or self._is_numeric(name):
            raise self._refusal(name, column, int(np.argmin(fits)), "a number")
        cells = _pc().replace_substring(text, "\xa0", " ").to_pylist()
        return text_column(unicodedata.normalize("NFC", cell) for cell in cells)

    def _is_numeric(self, name: str) -> bool:
        """Whether numbers are the rule in a column, however few of its cells are filled."""
        fits = self._fits[name]["."] | self._fits[name][","]
        return bool(fits.any() and 2 * fits.sum() >= (~_among(self._texts[name], [""])).sum())

    def _decimal_mark(self) -> str:
        """The only mark that makes a number of some cell. With no such cell, 1,234 is unclear."""
        proofs: dict[str, str] = {}
        # Spreadsheets that separate with semicolons mark thousands with points.
        unclear, doubtful = "", "[,.]" if self._sheet.separator == ";" else ","
        for name in filter(self._is_numeric, self._texts):
            point, comma = self._fits[name].values()
            for mark, only in ((".", point & ~comma), (",", comma & ~point)):
                if only.any():
                    proofs.setdefault(mark, self._quoted(name, int(np.argmax(only))))
            if (either := point & comma & _matching(self._texts[name], doubtful)).any():
                unclear = unclear or self._quoted(name, int(np.argmax(either)))
        if len(proofs) > 1:
            raise UsageError(
                f"decimal points and commas are mixed: {' and '.join(proofs.values())}"
            )
        if unclear and not proofs:
            raise UsageError(
                f"the mark may be for decimals or thousands in {unclear}; save the file with "
                "commas between cells, decimal points and no thousands separator"
            )
        return next(iter(proofs), ".")

    def _numbers(self, text: Any) -> Array:
        thousands = "," if self._mark == "." else r"\."
        text = _pc().replace_substring_regex(text, rf"^\+|{thousands}|{_SPACES}", "")
        text = _pc().replace_substring(_pc().replace_substring(text, ",", "."), "\u2212", "-")
        if _matching(text, r"^-?\d{1,20}$").all():
            return _whole_numbers(text)
        values = text.cast("float64").to_numpy()
        is_whole = (np.abs(values) < 2**53).all() and (values == np.trunc(values)).all()
        return values.astype(np.int64) if is_whole else values

    def _lists(self, name: str, column: str) -> Array:
        """Cells as pandas writes a list, [0.5, 1.0], or an array, [0.5 1. ]. They may nest."""
        rows: list[Array] = []
        for row, cell in enumerate(self._texts[name].to_pylist()):
            try:
                rows.append(np.array(_items(cell), np.float64))
            except (ValueError, RecursionError):
                raise self._refusal(
                    name, column, row, "a list of numbers, or of equal lists,"
                ) from None
            if rows[-1].shape != rows[0].shape:
                size = " by ".join(map(str, rows[0].shape))
                raise self._refusal(name, column, row, f"a list of {size} numbers")
        return np.stack(rows)

    def _quoted(self, name: str, row: int) -> str:
        return f"{self._texts[name][row].as_py()[:40]!r} ({self._sheet.place(row)}, column {name})"

    def _refusal(self, name: str, column: str, row: int, due: str) -> UsageError:
        cell = self._texts[name][row].as_py()[:40]
        found = f"{cell!r}" if cell else "an empty cell"
        others = (other for other in self._texts if other != name and self._is_numeric(other))
        is_alone = all(self._fits[other][self._mark][row] for other in others)
        return UsageError(
            f"{self._sheet.place(row)}, has {found} in column {name}, where {due} is due"
            + way_without(column) * is_alone
        )


def _items(cell: str) -> list[Any]:
    """The texts in a list, nested as they are there."""
    spaced = cell.replace(",", " ")
    if cell.count("[") == 1:
        return spaced[1:-1].split()
    quoted = re.sub(r"[^\s\[\]]+", lambda item: json.dumps(item[0]), spaced)
    return json.loads(re.sub(r'(?<=\])\s*(?=[\["])|(?<=")\s+(?=[\["])', ",", quoted))


def _whole_numbers(text: Any) -> Array:
    for dtype in ("int64", "uint64"):
        with suppress(pa().ArrowInvalid):  # They are past its range.
            return text.cast(dtype).to_numpy()
    return text.cast("float64").to_numpy()


def _matching(text: Any, pattern: str) -> Array:
    return np.asarray(_pc().match_substring_regex(text, pattern), bool)


def _among(text: Any, words: list[str]) -> Array:
    return np.asarray(_pc().is_in(text, value_set=pa().array(words)), bool)


def _pc() -> Any:
    return import_extra("pyarrow.compute", "formats")
