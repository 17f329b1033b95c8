"""Raw priorities, and the tree that is kept in step with them."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError, UsageError
from diskreplay.index.marks import Marks
from diskreplay.index.records import LIVE
from diskreplay.index.sum_tree import SUMMARY, SumTree
from diskreplay.index.table import Table
from diskreplay.index.undo import undone_on_failure
from diskreplay.kernels import links, tables, trees
from diskreplay.kernels.trees import LARGEST_LEAF, SMALLEST_LEAF
from diskreplay.native.sparse import Scratch


class Scale(NamedTuple):
    """A live step's mass is `(priority + eps) ** alpha`.

    One that is too large is infinite, and one that is too small stays above 0. So the root of a
    tree shows whether any is out of range.
    """

    alpha: float
    eps: float


class Priorities:
    """Until one is set, every priority is 1 and the table does not exist.

    Attributes:
        is_stored: whether the table was loaded from a commit.
        masses: each page's sum and least mass at `stored_scale`, as the last commit has them.
            They let a tree be drawn from before its pages are read.
    """

    def __init__(self, steps: Table, scratch: Scratch) -> None:
        self.table: Table | None = None
        self.is_stored = False
        self.highest = 1.0
        self.masses = Table("masses", SUMMARY, scratch, (), steps.directory.shelf)
        self.masses.check = _are_summaries
        self.stored_scale: Scale | None = None
        self._steps, self._scratch = steps, scratch
        self._tree: SumTree | None = None
        self._scale: Scale | None = None
        self._is_drawn_from = False
        self._knows_changes = False  # Whether the tree has heard of all since a commit's masses.

    def new_table(self) -> Table:
        table = Table("priorities", np.float64, self._scratch, (), self._steps.directory.shelf, 1.0)
        table.check = are_priorities
        return table

    def require_table(self) -> Table:
        if self.table is None:
            self.table = pad_like(self.new_table(), self._steps)
        return self.table

    def tree(self, alpha: float, eps: float) -> SumTree:
        """The tree to draw from. `UsageError` while a live priority is out of its range."""
        self._is_drawn_from = True
        tree = self._tree
        if tree is None or not tree.is_settled or self._scale != (alpha, eps):
            tree = self._settled(Scale(alpha, eps))
        if tree.total == math.inf or tree.least < SMALLEST_LEAF:
            raise self._out_of_range(tree, alpha, eps)
        if alpha * math.log(max(self.highest + eps, 1.0)) > math.log(LARGEST_LEAF) and tree.total:
            # It has been lowered since, and new steps must not bring it back.
            live = self._steps.start + np.flatnonzero(self._steps.all()["flags"] & LIVE)
            self.highest = float(self.read(live).max())
        return tree

    def weigh(self, scale: Scale, positions: Array) -> Array:
        """The masses at some positions, with 0 where there is no live step."""
        for table in (self._steps, self.table):
            if table and table.absent:
                table.load(positions)
        return trees.weigh(self._steps, self.table, scale.alpha, scale.eps, positions)

    def drop_tree(self) -> None:
        self._tree = None

    def refresh(self, positions: Array) -> None:
        """Tell the tree about steps that came, went or changed."""
        if len(positions):
            self._tell_tree(lambda tree: tree.refresh(positions))

    def refresh_marked(self, marks: Marks) -> None:
        self._tell_tree(lambda tree: tree.refresh(marks.listed()))

    def follow(self, changed: Array, added: range) -> None:
        """As `refresh`, for what a commit did."""
        self._tell_tree(
            lambda tree: tree.refresh(np.append(changed, np.arange(added.start, added.stop)), False)
        )

    def follow_extent(self) -> None:
        self._tell_tree(lambda tree: tree.cover(self._steps.start, self._steps.count))

    def unbuild(self, pages: range, has_changed: bool) -> None:
        """Tell the tree that these pages of steps or of priorities are no longer loaded."""
        self._tell_tree(lambda tree: tree.unbuild(pages, has_changed))

    def _tell_tree(self, news: Callable[[SumTree], None]) -> None:
        """The change has been made by now, so a tree that cannot follow it is built again."""
        tree, self._tree = self._tree, None
        if tree is not None:
            try:
                news(tree)
            except (MemoryError, OSError, CorruptionError):
                return
            self._tree = tree

    def read(self, positions: Array) -> Array:
        return np.ones(positions.shape) if self.table is None else self.table.read(positions)

    def append(self, start: int, given: Array, ids: Array) -> None:
        """Set the priorities of the offered steps that got `ids`, for which the table has room.

        NaN, or nothing `given`, means the highest seen.
        """
        count = self._steps.count
        if self.table is not None:
            self.highest = links.append_priorities(self.table, given, ids, self.highest)
        self.follow_extent()
        self._tell_tree(lambda tree: tree.refresh(np.arange(start, count)))

    def update(self, ids: Array, values: Array) -> int:
        """Set the priorities of those ids that are live, in order, and say how many were."""
        self._steps.load_ids(ids)
        table, positions = self.require_table(), tables.find_live(self._steps, ids, False)
        table.load(positions)
        count, highest = trees.set_priorities(table, positions, values)
        self.highest = max(self.highest, highest)
        self.refresh(positions)
        return count

    # The stored masses

    def adopt_masses(self, scale: Scale | None) -> None:
        """Note the scale of a commit's masses, once it has been followed."""
        self.stored_scale = scale
        if self._tree is None and scale and (self.is_stored or self.table is None):
            self._plant(scale)
            self._knows_changes = True

    def catch_up(self, scale: Scale, most: int) -> bool:
        """Sum up to `most` changed pages. True once all are."""
        return self._planted(scale).settle(self._stored(), self._is_drawn_from, most)

    def store_masses(self, scale: Scale | None) -> None:
        """Bring `masses` up to date, for the next commit."""
        masses = self.masses
        if scale is None:
            self.stored_scale, self._knows_changes = None, False
            if masses.count:
                with undone_on_failure(masses.parts()):
                    masses.replace(np.zeros(0, np.int64))
            return
        self.follow_extent()
        summaries, first = self._settled(scale).summaries(), self._steps.start >> self._steps.shift
        masses.pad(first + len(summaries))
        masses.load_range(first)
        stored = masses.span(first, masses.count).view(np.float64).reshape(-1, 2)
        changed = np.flatnonzero((stored != summaries).view(np.uint16))
        masses.dirty.add(first + changed)
        stored[changed] = summaries[changed]
        self.stored_scale = scale

    def masses_hold(self) -> bool:
        """Whether the stored masses are those of the steps. Another `pow` may round otherwise."""
        if self.stored_scale is None:
            return True
        tree = SumTree(self._steps.shift, None, partial(self.weigh, self.stored_scale))
        tree.cover(self._steps.start, self._steps.count)
        tree.settle(None, keep=False)
        stored = self.masses.read(
            np.arange(self._steps.start >> self._steps.shift, self.masses.count)
        )
        return np.allclose(stored.view(np.float64).reshape(-1, 2), tree.summaries(), 1e-9, 0)

    def _stored(self) -> Callable[[Array], Array] | None:
        is_usable = self._knows_changes and self._scale == self.stored_scale
        return self.masses.read if is_usable else None

    def _settled(self, scale: Scale) -> SumTree:
        tree = self._planted(scale)
        tree.settle(self._stored(), self._is_drawn_from)
        return tree

    def _planted(self, scale: Scale) -> SumTree:
        return self._tree if self._tree is not None and self._scale == scale else self._plant(scale)

    def _plant(self, scale: Scale) -> SumTree:
        self._scale, self._knows_changes = scale, False
        # Held weakly, so that a closed store's memory is freed at once.
        weigh = partial(Priorities.weigh, weakref.proxy(self), Scale(*map(float, scale)))
        self._tree, tree = None, SumTree(self._steps.shift, self._scratch, weigh)
        tree.cover(self._steps.start, self._steps.count)
        self._tree = tree
        return tree

    def _out_of_range(self, tree: SumTree, alpha: float, eps: float) -> UsageError:
        if tree.total == math.inf:
            leaf, fault = math.inf, f"over {LARGEST_LEAF:g}"
            remedy = "lower it with update_priorities, or open the store with a smaller alpha"
        else:
            leaf, fault = tree.least, f"under {SMALLEST_LEAF:.1e}, but not 0"
            remedy = "raise it with update_priorities, or open the store with a larger eps"
        (priority,) = self.read(np.array([tree.position_of(leaf)]))
        return UsageError(
            f"a step's priority of {priority:g} cannot be drawn in proportion: with "
            f"alpha={alpha:g} and eps={eps:g}, (priority + eps) ** alpha is {fault}; " + remedy
        )


def pad_like(table: Table, steps: Table) -> Table:
    """Give a new table its fill value for every step."""
    if steps.is_paged:
        table.begin_paging()
        table.drop_below(steps.start)
    table.pad(steps.count)
    return table


def are_priorities(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) < np.inf)


def _are_summaries(records: Array) -> bool:
    return bool(np.all((records["sum"] >= 0) & (records["least"] >= 0)))
