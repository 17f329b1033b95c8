"""The episodes at one moment, as a sorted table."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.multi.discovery import natural_order
from diskreplay.viewer.labels import reference, tags_of
from diskreplay.viewer.numbers import Report, shown, telling_digits
from diskreplay.viewer.tracker import NO_EPISODES

_SORTS = ("episode", "return", "length", "ended", "stream", "store")


class Page(NamedTuple):
    """Which rows are wanted. `first` and `holding` are episodes' ids in the whole set, or -1.

    Attributes:
        first: while this episode is listed, the page starts with it, whatever comes before.
        holding: if this episode is listed on another page, that page is given instead.
    """

    offset: int
    limit: int
    first: int
    holding: int


class Listing:
    """Never changes once made, so that any thread may read it. A set's ids leave as text: they
    can be too large for JavaScript's numbers.
    """

    def __init__(self, stores: list[Mapping[str, Array]], is_set: bool) -> None:
        self.table = {
            name: np.concatenate([empty, *(columns[name] for columns in stores)])
            for name, empty in NO_EPISODES.items()
        }
        self._is_set = is_set
        self._orders: dict[tuple[str, bool], Array] = {}

    @cached_property
    def digits(self) -> int:
        """Enough to tell the returns apart."""
        return telling_digits(self.table["return"])

    def totals(self) -> Report:
        lengths, is_finished = self.table["length"], self.table["is_finished"]
        returns = self.table["return"][is_finished]
        returns = returns[np.isfinite(returns)]
        return {
            "steps": int(lengths.sum()),
            "episodes": len(lengths),
            "mean_return": shown(returns.mean()) if len(returns) else None,
            "mean_length": shown(lengths[is_finished].mean()) if is_finished.any() else None,
        }

    def rows(self, sort: str, descending: bool, ended: str, ids: Array | None) -> Array:
        """In order, the rows that have this ending and one of these ids, where either is given."""
        rows = self._order(sort, descending)
        if ended:
            rows = rows[(self.table["ended"] == ended)[rows]]
        return rows if ids is None else rows[np.isin(self.table["id"], ids)[rows]]

    def page(self, rows: Array, page: Page) -> Report:
        ids, limit = self.table["id"][rows], page.limit
        offset = page.offset if page.offset < len(ids) else max(len(ids) - 1, 0) // limit * limit
        for place in np.flatnonzero(ids == page.first).tolist():
            offset = place
        for place in np.flatnonzero(ids == page.holding).tolist():
            offset = offset if 0 <= place - offset < limit else place // limit * limit
        found = [self._row(row) for row in rows[offset : offset + limit]]
        return {"total": len(rows), "offset": offset, "rows": found}

    def describe(self, episode_id: int) -> Report:
        rows = np.flatnonzero(self.table["id"] == episode_id)
        return self._row(rows[0]) if len(rows) else {}

    def _order(self, sort: str, descending: bool) -> Array:
        checks.one_of("sort", sort, _SORTS)
        if (sort, descending) not in self._orders:
            keys = _ranks(self.table[sort])
            # NaN sorts last whatever its sign, so unknown returns do in both directions.
            self._orders[sort, descending] = np.argsort(
                -keys if descending else keys, kind="stable"
            )
        return self._orders[sort, descending]

    def _row(self, row: int) -> Report:
        cells = {name: column[row] for name, column in self.table.items()}
        return {
            "id": str(cells["id"]),
            "episode": int(cells["episode"]),
            "ref": reference(cells["store"], cells["episode"]),
            "return": shown(cells["return"], self.digits) if cells["is_known"] else None,
            "length": int(cells["length"]),
            "ended": cells["ended"],
            "stream": str(cells["stream"]),
            "store": cells["store"] if self._is_set else None,
            "tags": tags_of(cells["metadata"]),
        }


def _ranks(column: Array) -> Array:
    if column.dtype != object:
        return column
    names = sorted(set(column), key=lambda name: natural_order(str(name)))
    ranks = {name: rank for rank, name in enumerate(names)}
    return np.array([ranks[name] for name in column], np.int64)
