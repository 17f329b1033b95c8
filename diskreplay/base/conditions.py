"""Conditions on episodes or steps, such as `length>100`. Nothing is evaluated as code."""

import json
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError

_FORM = re.compile(r"(.*?)(!=|<=|>=|=|<|>|~)(.*)", re.DOTALL)
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MISSPELT = {"=>": ">=", "=<": "<=", "<>": "!="}


class Condition(NamedTuple):
    """`text` is the value as it was written, and `value` what that spells.

    `number` is what numbers are compared with, if it spells one in JSON or in Python, as ".5" does.
    """

    key: str
    operator: str
    text: str
    value: Any
    number: float | None

    def holds(self, found: Any) -> bool:
        if self.operator in ("=", "!="):
            return self._equals(found) == (self.operator == "=")
        word = self.value if isinstance(self.value, str) else self.text
        if self.operator == "~":
            if isinstance(found, list):
                return any(map(self._equals, found))
            return isinstance(found, str) and word in found
        if isinstance(found, str) and isinstance(self.value, str):
            return _ORDERS[self.operator](found, word)
        are_numbers = isinstance(found, int | float) and self.number is not None
        return are_numbers and _ORDERS[self.operator](found, self.number)

    def holds_for(self, column: Array) -> Array:
        """For each of some steps' values. A float32 of 0.1 equals 0.1."""
        if column.dtype == object:
            known = {text: self.holds(text) for text in set(column.tolist())}
            return np.array([known[text] for text in column.tolist()], bool)
        if self.operator == "~" or self.number is None:
            return np.full(len(column), self.operator == "!=")
        compare = (_ORDERS | {"=": operator.eq, "!=": operator.ne})[self.operator]
        numbers = column.view(np.uint8) if column.dtype == bool else column
        if column.dtype.kind == "f" and abs(self.number) > float(np.finfo(column.dtype).max):
            numbers = column.astype(object)  # In the column's type, it would pass for infinity.
        with np.errstate(invalid="ignore"):
            return np.asarray(compare(numbers, self.number))

    def _equals(self, found: Any) -> bool:
        return found in (self.value, self.text) or (found is not None and found == self.number)


Conditions = tuple[Condition, ...]


def checked(where: Any) -> Conditions:
    """One condition, or a list of them."""
    is_list = isinstance(where, Iterable) and not isinstance(where, str | bytes | dict)
    return tuple(map(_condition, where if is_list else [where]))


def value_of(text: str) -> Any:
    """JSON if it parses, and otherwise the text. True and false may be in any case."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text


def _condition(text: Any) -> Condition:
    match = _FORM.fullmatch(text) if isinstance(text, str) else None
    if not match or not match[1].strip():
        raise UsageError(
            f"{text!r:.80} is not a condition such as 'success=true' or 'length>100'; "
            "the operators are =, !=, <, <=, >, >= and ~ (contains)"
        )
    key, sign, value = (part.strip() for part in match.groups())
    if sign == "=" and match[3].startswith("="):
        raise UsageError(f'write {text!r:.80} with one "="; quote a value that begins with another')
    if (meant := _MISSPELT.get(sign + match[3][:1])) and _number_in(value[1:]) is not None:
        raise UsageError(f'write {text!r:.80} with "{meant}"; quote a value that is text')
    spelt = value_of(value)
    number = spelt if isinstance(spelt, int | float) else _number_in(value)
    return Condition(key, sign, value, spelt, number)


def _number_in(text: str) -> float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return None
