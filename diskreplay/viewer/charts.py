"""The return and the length of many episodes, thinned to what a chart can show."""

from collections.abc import Mapping

import numpy as np

from diskreplay.batch import Array
from diskreplay.viewer.labels import reference
from diskreplay.viewer.numbers import Report, bucket_starts, plottable

_RUNS = 400
_MAX_DOTS = 3000


def charts(table: Mapping[str, Array], rows: Array) -> Report:
    """Of those of the rows that have ended, since an open episode's figures are not final."""
    rows = rows[table["is_ended"][rows]]
    odd = rows[table["is_known"][rows] & ~np.isfinite(table["return"][rows])]
    marked = _dots(table, "return", odd[bucket_starts(len(odd), _RUNS)])
    return {
        "count": len(rows),
        "unfinished": int(np.count_nonzero(~table["is_finished"][rows])),
        "return": _chart(table, "return", rows) | {"not_finite": marked | {"count": len(odd)}},
        "length": _chart(table, "length", rows),
    }


def _chart(table: Mapping[str, Array], name: str, rows: Array) -> Report:
    """The range and the mean of each run of episodes, and the episodes that can be clicked.

    `x` is the id that a run starts with.
    """
    values = table[name][rows].astype(np.float64)
    starts, is_finite = bucket_starts(len(rows), _RUNS), np.isfinite(values)
    values[~is_finite] = np.nan
    lowest, highest = (_peaks(sign * values, starts) for sign in (-1, 1))
    counts = is_finite & table["is_finished"][rows]
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.where(counts, values, 0), starts)
        means = sums / np.add.reduceat(counts.astype(np.int64), starts)
    is_thinned = len(rows) > _MAX_DOTS
    dots = np.union1d(lowest, highest) if is_thinned else np.arange(len(rows))
    return {
        "x": table["episode"][rows[starts]].tolist(),
        "low": plottable(values[lowest]),
        "mean": plottable(means),
        "high": plottable(values[highest]),
        "span": table["episode"][rows[[0, -1]]].tolist() if len(rows) else [0, 0],
        "is_thinned": is_thinned,
        "dots": _dots(table, name, rows[dots[is_finite[dots]]]),
    }


def _peaks(values: Array, starts: Array) -> Array:
    """Where the highest value of each run is."""
    runs = np.split(np.where(np.isnan(values), -np.inf, values), starts)[1:]
    return starts + np.array([run.argmax() for run in runs], np.int64)


def _dots(table: Mapping[str, Array], name: str, rows: Array) -> Report:
    ids = table["episode"][rows].tolist()
    return {
        "x": ids,
        "y": plottable(table[name][rows]),
        "ref": list(map(reference, table["store"][rows], ids)),
        "is_finished": table["is_finished"][rows].tolist(),
    }
