"""A field's numbers over an episode: thinned to what a plot can show, and searched for NaN."""

import math

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.viewer.numbers import Report, bucket_starts, plottable
from diskreplay.viewer.timeline import Timeline

LINES = 8  # In one plot. The player pages through a field that has more.
_POINTS = 600
_MAX_MARKS = 2000


def lines_of(values: Array, first: int) -> Array:
    """`[steps, lines]`, from one element of the flattened values on."""
    flat = values.reshape(len(values), -1)
    if first >= flat.shape[1]:
        raise UsageError(f"the field has {flat.shape[1]} values a step, none from {first} on")
    return flat[:, first : first + LINES]


def series(timeline: Timeline, name: str, rows: range, line: int) -> Report:
    """The lowest and highest value in each run of steps, so that no spike is lost."""
    starts = rows.start + bucket_starts(len(rows), _POINTS)
    count = len(range(math.prod(timeline.schema[name].shape))[line : line + LINES])
    low, high = np.full((2, len(starts), count), np.nan)
    odd_count = 0
    for start, piece in timeline.pieces(name, rows):
        values = lines_of(piece, line)
        values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
        is_odd = ~np.isfinite(values)
        values[is_odd] = np.nan
        first, last = np.searchsorted(starts, [start, start + len(piece) - 1], "right") - 1
        runs = slice(first, last + 1)
        cuts = np.maximum(starts[runs] - start, 0)
        low[runs] = np.fmin(low[runs], np.fmin.reduceat(values, cuts))
        high[runs] = np.fmax(high[runs], np.fmax.reduceat(values, cuts))
        odd_count += int(is_odd.sum())
    return {
        "step": starts.tolist(),
        "low": plottable(low.T),
        "high": plottable(high.T) if len(starts) < len(rows) else None,
        "not_finite": odd_count,
    }


def not_finite(timeline: Timeline, name: str) -> Report:
    """How many values are NaN or infinite, the steps that hold any, and the first line in each.

    Of very many steps, the first in each stretch of the episode stands for the others.
    """
    length = timeline.length(name)
    counts, lines = np.zeros((2, length), np.int64)
    for start, values in timeline.pieces(name, range(length)):
        rows = slice(start, start + len(values))
        if values.dtype == object:  # Ragged.
            counts[rows] = [np.count_nonzero(~np.isfinite(value)) for value in values]
        elif (is_odd := ~np.isfinite(values).reshape(len(values), -1)).any():
            counts[rows], lines[rows] = is_odd.sum(axis=1), is_odd.argmax(axis=1)
    steps = np.flatnonzero(counts)
    if len(steps) > _MAX_MARKS:
        steps = steps[np.unique(steps * _MAX_MARKS // length, return_index=True)[1]]
    return {"count": int(counts.sum()), "steps": steps.tolist(), "lines": lines[steps].tolist()}
