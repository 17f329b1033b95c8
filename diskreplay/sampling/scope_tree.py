"""Keeping a sum tree over the steps of a scope up to date, at the cost of what changes."""

import weakref
from abc import ABC, abstractmethod
from functools import partial

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.sum_tree import SUMMARY, SumTree
from diskreplay.sampling.scope import Scope

_NONE = np.zeros(0, np.int64)


class ScopeTree(ABC):
    """Its leaves follow from the steps alone, so draws do not depend on when it was built."""

    origin = 0  # No lower position has a leaf.

    def __init__(self, index: Index) -> None:
        self.index, self.scope = index, Scope(0, 0, 0)
        self._watch = index.steps.watch()
        self._tree: SumTree | None = None

    def tree(self, scope: Scope) -> SumTree:
        steps, before, self.scope = self.index.steps, self.scope, scope
        tree, self._tree = self._tree, None  # If this fails, it is built again.
        changed, due = steps.news(self._watch), None
        if tree is not None and changed is not None and scope.era == before.era:
            due = self.follow(*_moved(changed, before, scope), before)
        if tree is None or due is None:
            self.start()
            tree = SumTree(steps.shift, self.index.scratch, partial(_weigh, weakref.proxy(self)))
            due = _pages_of(scope, steps.shift)
        tree.cover(max(steps.start, self.origin), steps.count)
        tree.refresh(due[due >= steps.start])
        tree.settle(lambda pages: np.zeros(len(pages), SUMMARY), keep=True)
        self._tree = tree
        return tree

    @abstractmethod
    def weigh(self, positions: Array) -> Array:
        """The leaves at any positions."""

    @abstractmethod
    def start(self) -> None:
        """Prepare for a new tree."""

    @abstractmethod
    def follow(self, changed: Array, passed: Array, before: Scope) -> Array | None:
        """The positions whose leaves may differ now, or None to start again.

        Args:
            changed: the steps that are new, or whose records have changed, in order.
            passed: those between where the scope began `before`, and where it begins now.
        """


def _weigh(owner: ScopeTree, positions: Array) -> Array:
    return owner.weigh(positions)


def _moved(changed: Array, before: Scope, scope: Scope) -> tuple[Array, Array]:
    if not len(changed) and (before.first, before.hi) == (scope.first, scope.hi):
        return _NONE, _NONE
    lo, hi = sorted([before.first, scope.first])
    new = np.arange(max(before.hi, scope.first), scope.hi)
    return np.concatenate([changed[changed < before.hi], new]), np.arange(lo, min(hi, before.hi))


def _pages_of(scope: Scope, shift: int) -> Array:
    """A position in each page that has a step in scope."""
    if scope.members is None:
        return np.arange(scope.lo >> shift, -(-scope.hi >> shift)) << shift
    return scope.members[np.diff(scope.members >> shift, prepend=-1) != 0]
