"""`[time, stream]` arrays as flat rows, one moment after another."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import map_leaves
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema import nesting
from diskreplay.schema.casts import column_length
from diskreplay.schema.schema import common_length
from diskreplay.schema.steps import Given, RowOptions

Shape = tuple[int, int]


def shape_of(columns: Mapping[str, Any]) -> Shape:
    length = common_length(columns)
    widths: dict[int, str] = {}
    for name, column in columns.items():
        if len(getattr(column, "shape", ())) > 1:
            found = {column.shape[1]}
        else:
            what = f"{name!r} needs [time, stream] values, so each moment's"
            found = {_width(what, row) for row in column}
        widths |= dict.fromkeys(found, name)
    if len(widths) > 1:
        sizes = " and ".join(f"{width} in {name!r}" for width, name in widths.items())
        raise SchemaError(f"the fields must have one number of streams, and have {sizes}")
    return length, next(iter(widths), 0)


def flatten(steps: Any, options: RowOptions) -> tuple[Given, RowOptions, Shape]:
    steps = nesting.as_step(steps)
    columns = nesting.flatten(steps)
    shape = shape_of(columns)
    flat = {name: _flat(column) for name, column in columns.items()}
    for name, lengths in getattr(steps, "lengths", {}).items():
        if name in flat:  # A batch that was read has its ragged values padded.
            flat[name] = [row[:n] for row, n in zip(flat[name], _flat(lengths), strict=True)]
    options = options._replace(
        mask=_for_each_row("mask", options.mask, "b", "booleans", shape),
        priority=_for_each_row("priority", options.priority, "fiu", "numbers", shape),
        final_obs=None if options.final_obs is None else _final_rows(options.final_obs, shape),
    )
    return Given(flat, steps), options, shape


def _width(what: str, row: Any) -> int:
    try:
        return column_length("", row)
    except SchemaError:
        raise SchemaError(f"field {what} entry must have a length, not be {row!r:.40}") from None


def _flat(column: Any) -> Any:
    if len(getattr(column, "shape", ())) < 2:
        return [value for row in column for value in row]
    array = checks.as_array(column)
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _for_each_row(name: str, value: Any, kinds: str, what: str, shape: Shape) -> Any:
    if value is None:
        return None
    array = checks.numbers(name, value, kinds, what)
    if array.shape not in ((), shape[1:], shape, (*shape, 1)):
        raise UsageError(f"{name} must have shape {shape} or {shape[1:]}, not {array.shape}")
    return np.broadcast_to(array[..., 0] if array.ndim == 3 else array, shape).ravel()


def _final_rows(final_obs: Any, shape: Shape) -> Any:
    """It is shaped like `next_obs`, or is a list of what `add_batch` would get at each moment."""
    if isinstance(final_obs, list):
        moments = [_entries(moment, shape[1]) for moment in final_obs]
        flat, columns = _flat(moments), {"final_obs": moments}
    else:
        columns = nesting.flatten({"final_obs": final_obs})
        flat = None
    if shape[0] and shape_of(columns) != shape:
        raise UsageError(f"final_obs must have an entry for each of the {shape} rows")
    if flat is None:
        outline = nesting.outline_of({"final_obs": final_obs})
        return nesting.nest(outline, {name: _flat(c) for name, c in columns.items()})["final_obs"]
    return flat


def _entries(moment: Any, width: int) -> Any:
    if moment is None:
        return [None] * width
    if isinstance(moment, Mapping | tuple):
        return [map_leaves(lambda part, row=row: part[row], moment) for row in range(width)]
    return moment
