"""Raw priorities, and the tree that is kept in step with them."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.lookup import find
from diskreplay.index.records import LIVE
from diskreplay.index.sum_tree import PriorityTree
from diskreplay.index.table import CHANGED, Table, in_blocks
from diskreplay.native.intrinsics import kernel

_ALL_ONES = np.zeros(0)  # What the tree is given in place of a table.


class Priorities:
    """Until one is set, every priority is 1 and the table does not exist."""

    def __init__(self, steps: Table, scratch: str | None) -> None:
        self.table: Table | None = None
        self.is_stored = False  # Whether the table was loaded from a commit.
        self.highest = 1.0
        self._steps = steps
        self._scratch = scratch
        self._tree: PriorityTree | None = None

    def require_table(self) -> Table:
        if self.table is None:
            table = Table("priorities", np.float64, self._scratch)
            table.reserve(self._steps.count)
            table.count = self._steps.count
            table.data[: table.count] = 1.0
            self.table = table
        return self.table

    def tree(self, alpha: float, eps: float) -> PriorityTree:
        """The tree to draw from. `UsageError` while a live priority is out of its range."""
        if self._tree is None or (self._tree.alpha, self._tree.eps) != (alpha, eps):
            tables = self._steps.data, self._values()
            tree = PriorityTree(len(self._steps.data), alpha, eps, self._scratch)
            in_blocks(self._steps.count, 8, lambda at: tree.refresh(*tables, np.r_[at]))
            self._tree = tree
        self._tree.require_in_range(self._values())
        if self._tree.is_too_large(self.highest) and self._tree.total:
            # It has been lowered since, and new steps must not bring it back.
            self.highest = float(self.read(np.flatnonzero(self._tree.leaves)).max())
        return self._tree

    def drop_tree(self) -> None:
        self._tree = None

    def refresh(self, positions: Array) -> None:
        """Tell the tree about steps that came, went or changed."""
        if self._tree is not None and len(positions):
            self._tree.refresh(self._steps.data, self._values(), positions)

    def read(self, positions: Array) -> Array:
        return np.ones(positions.shape) if self.table is None else self.table.data[positions]

    def append(self, start: int, given: Array | None) -> None:
        """Set the priorities of new steps. NaN, or None for all, means the highest seen."""
        count = self._steps.count
        values: float | Array = self.highest
        if given is not None and len(given):
            highest = np.fmax(np.fmax.accumulate(given), self.highest)
            values, self.highest = np.where(np.isnan(given), highest, given), float(highest[-1])
        if self.table is not None:
            self.table.reserve(count)
            self.table.data[start:count], self.table.count = values, count
        if self._tree is not None:
            self.refresh(np.arange(start, count))

    def update(self, ids: Array, values: Array) -> int:
        """Set the priorities of those ids that are live, in order, and say how many were."""
        table, positions = self.require_table(), np.empty(len(ids), np.int64)
        steps = self._steps.data, self._steps.count
        tree, self._tree = self._tree, None  # If we are interrupted, it is rebuilt.
        count, highest = _update(*steps, table.data, table.dirty, ids, values, positions)
        self.highest = max(self.highest, highest)
        if tree is not None:
            tree.refresh(self._steps.data, table.data, positions)
        self._tree = tree
        return count

    def _values(self) -> Array:
        return _ALL_ONES if self.table is None else self.table.data


@kernel
def _update(
    steps: Array, end: int, stored: Array, dirty: Array, ids: Array, values: Array, found: Array
) -> tuple[int, float]:
    count, highest = 0, 0.0
    for i in range(len(ids)):
        at = find(steps, end, ids[i])
        found[i] = at if at >= 0 and steps[at].flags & LIVE else -1
        if found[i] >= 0:
            stored[at], dirty[at] = values[i], CHANGED
            count, highest = count + 1, max(highest, values[i])
    return count, highest
