"""The short path of `add`: a step whose values plainly fit goes straight into the tail."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import SchemaError
from diskreplay.schema.field import is_ragged, is_text
from diskreplay.schema.nesting import flatten
from diskreplay.schema.schema import Schema
from diskreplay.storage.ragged import blank_value

_NO_RANGE = (1, 0)


class QuickCopier:
    """Copies one step into a slot. Anything unusual is cast by the schema's general rules."""

    def __init__(self, schema: Schema, columns: Mapping[str, Array]) -> None:
        self._schema = schema
        self._fields = []
        self._ragged = [columns[name] for name in schema.ragged]
        self._blanks = [blank_value(schema.fields[name]) for name in schema.ragged]
        for name, field in schema.fields.items():
            exact, ranged, bounds = (), (), _NO_RANGE
            if not field.shape:
                exact, ranged, bounds = _scalar_rules(name, field.dtype)
            # Only an empty ragged value is plain: others count against the tail's budget.
            shape = (0, *field.shape[1:]) if is_ragged(field) else field.shape
            entry = name, columns[name], field.dtype, shape, exact, ranged, *bounds
            self._fields.append(entry)

    @staticmethod
    def suits(schema: Schema) -> bool:
        return not any(map(is_text, schema.fields.values()))

    def copy(self, step: Mapping[str, Any], slot: int) -> bool:
        """False if the step needs the general path, which also words any refusal."""
        try:
            if not self._schema.is_flat:
                step = flatten(step)
            found = 0
            for name, column, dtype, shape, exact, ranged, lo, hi in self._fields:
                value: Any = step.get(name)
                kind = type(value)
                if (
                    (value.dtype == dtype and value.shape == shape)
                    if kind is np.ndarray
                    else (kind in exact or (kind in ranged and lo <= value <= hi))
                ):
                    column[slot] = value
                elif value is None:
                    if name not in self._schema.mutable:
                        return False
                    column[slot] = 0
                    continue
                elif isinstance(value, tuple | Mapping) or column.dtype == object:
                    return False
                else:
                    column[slot] = self._schema.cast_field(name, [value])[0]
                found += 1
        except SchemaError:
            return False
        if self._ragged:  # Hold no array of the caller's.
            for column, blank in zip(self._ragged, self._blanks, strict=True):
                column[slot] = blank
        return found == len(step)


def _scalar_rules(name: str, dtype: np.dtype[Any]) -> tuple[Any, Any, tuple[Any, Any]]:
    """The types that always fit a scalar field, and those that fit within some bounds."""
    if dtype.kind == "b":
        return (bool, np.bool_), (), _NO_RANGE
    if dtype.kind in "iu":
        return (dtype.type,), (int,), (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max)
        may_round = (int,) if name == "reward" and dtype == np.float32 else ()
        return (dtype.type,), (float, np.float64, *may_round), (-largest, largest)
    return (dtype.type,), (), _NO_RANGE
