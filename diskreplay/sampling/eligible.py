"""A tree over only the steps that a draw would accept, for when rejection finds too few of them.

Its leaves follow from the steps alone, so draws do not depend on when it was built.
"""

import weakref
from functools import partial

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.priorities import Scale
from diskreplay.index.records import FIRST, GAP_AFTER, GAP_BEFORE, LAST
from diskreplay.index.sum_tree import SUMMARY, SumTree
from diskreplay.kernels import choosing
from diskreplay.sampling.reading import Reach
from diskreplay.sampling.scope import Scope, have_windows

_NONE = np.zeros(0, np.int64)


class Eligible:
    """Good for as long as the index has the same table of priorities. No `scale` means uniform."""

    def __init__(self, index: Index, reach: Reach, scale: Scale | None) -> None:
        self._index, self._reach, self._scale = index, reach, scale
        self._priorities = index.priorities.table if scale else None
        self._steps_watch = index.steps.watch()
        self._priorities_watch = self._priorities and self._priorities.watch()
        self._scope = Scope(0, 0, 0)
        self._tree: SumTree | None = None

    def tree(self, scope: Scope) -> SumTree:
        index, before, self._scope = self._index, self._scope, scope
        tree, self._tree = self._tree, None  # If this fails, it is built again.
        if self._reach.stride > 1:
            index.numbers.catch_up()
        changed, updated = index.steps.news(self._steps_watch), _NONE
        if self._priorities and self._priorities_watch:
            updated = self._priorities.news(self._priorities_watch)  # type: ignore[assignment]
        if tree is None or changed is None or updated is None or scope.era != before.era:
            tree = SumTree(index.steps.shift, index.scratch, partial(_weigh, weakref.proxy(self)))
            due = _pages_of(scope, index.steps.shift)
        else:
            is_still = not len(changed) and (before.first, before.hi) == (scope.first, scope.hi)
            due = updated if is_still else np.append(updated, self._reshaped(changed, before))
        tree.cover(index.steps.start, index.steps.count)
        tree.refresh(due[due >= index.steps.start])
        tree.settle(lambda pages: np.zeros(len(pages), SUMMARY), keep=True)
        self._tree = tree
        return tree

    def weigh(self, positions: Array) -> Array:
        index, leaves = self._index, np.zeros(len(positions))
        (rows,) = (self._scope.holds(positions) & (positions < index.steps.count)).nonzero()
        rows = rows[have_windows(index, positions[rows], self._reach)]
        leaves[rows] = index.priorities.weigh(self._scale, positions[rows]) if self._scale else 1
        return leaves

    def _reshaped(self, changed: Array, before: Scope) -> Array:
        """The steps that may have entered or left the scope, or whose windows may have changed."""
        index, scope = self._index, self._scope
        changed = np.append(changed[changed < before.hi], np.arange(before.hi, scope.hi))
        lo, hi = sorted([before.first, scope.first])
        passed = np.arange(max(lo, index.steps.start), hi)
        return np.concatenate([self._around(changed[changed >= index.head]), changed, passed])

    def _around(self, changed: Array) -> Array:
        """The other steps whose windows reach some changed ones, which are sorted."""
        steps, reach, found = self._index.steps, self._reach, [_NONE]
        backwards = reach.ahead, False, GAP_BEFORE | FIRST * (not reach.across)
        for way in (backwards, (reach.back, True, GAP_AFTER | LAST)):
            if way[0] and len(changed):
                steps.load_along(changed, *way)
                found.append(choosing.reached_from(steps, changed, *way))
        return np.concatenate(found)


def _weigh(eligible: Eligible, positions: Array) -> Array:
    return eligible.weigh(positions)


def _pages_of(scope: Scope, shift: int) -> Array:
    """A position in each page that has a step in scope."""
    if scope.members is None:
        return np.arange(scope.lo >> shift, -(-scope.hi >> shift)) << shift
    return scope.members[np.diff(scope.members >> shift, prepend=-1) != 0]
