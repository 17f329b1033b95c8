"""A field's numbers over an episode: thinned to what a plot can show, and searched for NaN."""

import math

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.viewer.numbers import Report, bucket_starts, plottable, shown, telling_digits
from diskreplay.viewer.pictures import is_camera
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


def readouts(lines: Array) -> list[list[str]]:
    """Each step's values as text, with the digits that tell it from the next step."""
    digits = [telling_digits(line) for line in lines.T]
    return [list(map(shown, step, digits)) for step in lines.tolist()]


def series(timeline: Timeline, name: str, rows: range, line: int) -> Report:
    """The lowest and highest value in each run of steps, so that no spike is lost."""
    starts = rows.start + bucket_starts(len(rows), _POINTS)
    count = len(range(math.prod(timeline.schema[name].shape))[line : line + LINES])
    low, high = np.full((2, len(starts), count), np.nan)
    for start, piece in timeline.pieces(name, rows):
        values = lines_of(piece, line)
        values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
        values[np.isinf(values)] = np.nan
        first, last = np.searchsorted(starts, [start, start + len(piece) - 1], "right") - 1
        runs = slice(first, last + 1)
        cuts = np.maximum(starts[runs] - start, 0)
        low[runs] = np.fmin(low[runs], np.fmin.reduceat(values, cuts))
        high[runs] = np.fmax(high[runs], np.fmax.reduceat(values, cuts))
    return {
        "step": starts.tolist(),
        "low": plottable(low.T),
        "high": plottable(high.T) if len(starts) < len(rows) else None,
    }


def not_finite(timeline: Timeline, name: str) -> Report:
    """The `count` of NaN and infinities, and the steps that hold any, which are `marked`.

    `steps` and `lines` say where each run of them begins.
    """
    length, is_picture = timeline.length(name), is_camera(timeline.schema[name])
    counts, starts = np.zeros(length, np.int64), []
    before: Array = np.zeros(1, np.int8)
    for start, values in timeline.pieces(name, range(length)):
        rows = slice(start, start + len(values))
        counts[rows] = _count_odd(values)
        has_lines = counts[rows].any() and not is_picture and values.dtype != object
        kinds = _kinds(values) if has_lines else np.sign(counts[rows, None]).astype(np.int8)
        places, before = _run_starts(kinds, before) + np.array([start, 0]), kinds[-1]
        starts.append(places[_spread(places[:, 0], length)])
    places, marked = np.concatenate(starts), np.flatnonzero(counts)
    steps, lines = places[_spread(places[:, 0], length)].T.tolist()
    marked = marked[_spread(marked, length)]
    return {"count": int(counts.sum()), "marked": marked.tolist(), "steps": steps, "lines": lines}


def _count_odd(values: Array) -> Array:
    if values.dtype == object:  # Ragged.
        return np.array([np.count_nonzero(~np.isfinite(value)) for value in values])
    is_odd = ~np.isfinite(values).reshape(len(values), -1)
    return is_odd.sum(axis=1) if is_odd.any() else np.zeros(len(values), np.int64)


def _kinds(values: Array) -> Array:
    """`[steps, lines]`: 0 for a finite value, 1 for NaN and 2 for an infinity."""
    flat = values.reshape(len(values), -1)
    return np.where(np.isinf(flat), np.int8(2), np.isnan(flat))


def _run_starts(kinds: Array, before: Array) -> Array:
    """Rows of a step and a line. Neighbouring lines that go wrong together are one run."""
    new = kinds * (kinds != np.vstack([np.resize(before, kinds.shape[1]), kinds[:-1]]))
    return np.argwhere((new > 0) & (np.diff(new, prepend=np.int8(0)) != 0))


def _spread(steps: Array, length: int) -> Array:
    """Which to keep. Of very many steps, the first in each stretch stands for the others."""
    if len(steps) <= _MAX_MARKS:
        return np.arange(len(steps))
    return np.unique(steps * _MAX_MARKS // length, return_index=True)[1]
