"""A tree over only the steps that a draw would accept, for when rejection finds too few of them."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.priorities import Scale
from diskreplay.index.records import FIRST, GAP_AFTER, GAP_BEFORE, LAST
from diskreplay.kernels import choosing
from diskreplay.sampling.reading import Reach
from diskreplay.sampling.scope import Scope, have_windows
from diskreplay.sampling.scope_tree import ScopeTree

_NONE = np.zeros(0, np.int64)


class Eligible(ScopeTree):
    """Good for as long as the index has the same table of priorities. No `scale` means uniform."""

    def __init__(self, index: Index, reach: Reach, scale: Scale | None) -> None:
        super().__init__(index)
        self._reach, self._scale = reach, scale
        self._priorities = index.priorities.table if scale else None
        self._priorities_watch = self._priorities and self._priorities.watch()

    def weigh(self, positions: Array) -> Array:
        index, leaves = self.index, np.zeros(len(positions))
        (rows,) = (self.scope.holds(positions) & (positions < index.steps.count)).nonzero()
        rows = rows[have_windows(index, positions[rows], self._reach)]
        leaves[rows] = index.priorities.weigh(self._scale, positions[rows]) if self._scale else 1
        return leaves

    def start(self) -> None:
        self._updated()

    def follow(self, changed: Array, passed: Array, before: Scope) -> Array | None:
        updated = self._updated()
        if updated is None or not (len(changed) or len(passed)):
            return updated
        around = self._around(changed[changed >= self.index.head])
        return np.concatenate([updated, *around, changed, passed])

    def _updated(self) -> Array | None:
        """The steps whose priorities have changed since the last call, or None if any may have."""
        table, watch = self._priorities, self._priorities_watch
        return table.news(watch) if table and watch else _NONE

    def _around(self, changed: Array) -> list[Array]:
        """The other steps whose windows reach some changed ones, which are sorted."""
        steps, reach, found = self.index.steps, self._reach, []
        backwards = reach.ahead, False, GAP_BEFORE | FIRST * (not reach.across)
        for way in (backwards, (reach.back, True, GAP_AFTER | LAST)):
            if way[0] and len(changed):
                steps.load_along(changed, *way)
                found.append(choosing.reached_from(steps, changed, *way))
        return found
