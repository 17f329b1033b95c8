"""The episodes at one moment, as a sorted table and as charts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array
from diskreplay.multi.discovery import natural_order
from diskreplay.viewer.numbers import bucket_starts, plottable, shown
from diskreplay.viewer.sources import short_names

_CHART_POINTS = 400

Report = dict[str, Any]


class Listing:
    """Never changes once made, so that any thread may read it. Ids leave as text: they can be
    too large for JavaScript's numbers.
    """

    def __init__(self, table: Mapping[str, Array], returns: Array, known: Array) -> None:
        self._table = table
        self._returns = np.where(known, returns, np.nan)
        self._known = known.copy()
        self._finished = np.flatnonzero(table["ended"] != "open")
        self._stores = short_names(set(table.get("store", ())))
        self._orders: dict[tuple[str, bool], Array] = {}

    def totals(self) -> Report:
        returns = self._returns[self._finished]
        returns, lengths = returns[np.isfinite(returns)], self._table["length"]
        return {
            "steps": int(lengths.sum()),
            "episodes": len(lengths),
            "mean_return": shown(returns.mean()) if len(returns) else None,
            "mean_length": shown(lengths[self._finished].mean()) if len(self._finished) else None,
        }

    def page(self, sort: str, descending: bool, ended: str, offset: int, limit: int) -> Report:
        order = self._order(sort, descending)
        if ended:
            order = order[(self._table["ended"] == ended)[order]]
        offset = min(offset, max(len(order) - 1, 0) // limit * limit)
        rows = [self._row(row) for row in order[offset : offset + limit]]
        return {"total": len(order), "offset": offset, "rows": rows}

    def charts(self) -> Report:
        """Of the episodes that have ended, since an open one's figures are not final."""
        return {
            "count": len(self._finished),
            "return": self._chart(self._returns),
            "length": self._chart(self._table["length"].astype(np.float64)),
        }

    def describe(self, episode_id: int) -> Report | None:
        rows = np.flatnonzero(self._table["id"] == episode_id)
        return self._row(rows[0]) if len(rows) else None

    def _chart(self, column: Array) -> Report:
        """Each point covers a run of episodes, and names the one with the highest value."""
        values = column[self._finished]
        starts = bucket_starts(len(values), _CHART_POINTS)
        if not len(values):
            return {"start": [], "low": [], "mean": [], "high": [], "id": []}
        finite = np.isfinite(values)
        values, ranked = np.where(finite, values, np.nan), np.where(finite, values, -np.inf)
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(np.where(finite, values, 0), starts)
            means = sums / np.add.reduceat(finite.astype(np.int64), starts)
        highest = starts + [run.argmax() for run in np.split(ranked, starts[1:])]
        return {
            "start": starts.tolist(),
            "low": plottable(np.fmin.reduceat(values, starts)),
            "mean": plottable(means),
            "high": plottable(np.fmax.reduceat(values, starts)),
            "id": [str(value) for value in self._table["id"][self._finished[highest]]],
        }

    def _order(self, sort: str, descending: bool) -> Array:
        checks.one_of("sort", sort, ("id", "return", "length", "ended", "stream", "store"))
        if (sort, descending) not in self._orders:
            keys = self._keys(sort)
            # NaN sorts last whatever its sign, so unknown returns do in both directions.
            self._orders[sort, descending] = np.argsort(
                -keys if descending else keys, kind="stable"
            )
        return self._orders[sort, descending]

    def _keys(self, sort: str) -> Array:
        column = self._returns if sort == "return" else self._table.get(sort, self._table["id"])
        if column.dtype != object:
            return column
        names = sorted(set(column), key=lambda name: natural_order(str(name)))
        ranks = {name: rank for rank, name in enumerate(names)}
        return np.array([ranks[name] for name in column], np.int64)

    def _row(self, row: int) -> Report:
        table = self._table
        return {
            "id": str(table["id"][row]),
            "return": shown(self._returns[row]) if self._known[row] else None,
            "length": int(table["length"][row]),
            "ended": table["ended"][row],
            "stream": str(table["stream"][row]),
            "store": self._stores[table["store"][row]] if "store" in table else None,
        }
