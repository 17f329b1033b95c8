"""The groups of a large store, kept up to date at the cost of the steps that come and go."""

import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import LIVE
from diskreplay.index.sum_tree import SumTree
from diskreplay.kernels import choosing
from diskreplay.kernels.rng import integers
from diskreplay.sampling.groups import Groups, GroupShape, choose, lay_out
from diskreplay.sampling.scope import Scope

# Up to this many groups, a draw lists them all.
FEW = 256

_ROUNDS = 4
_FIRST, _SIZE, _END = range(3)


class LargeGroups(Groups):
    """Each group's members lie in order in a *pool*, where it moves on once it outgrows its room.

    A tree with a leaf of 1 at each group's oldest member finds a group by its rank.
    """

    def __init__(self, index: Index) -> None:
        super().__init__()
        self._watch = index.steps.watch()
        self._tree: SumTree | None = None
        self._pool = np.zeros(0, np.int64)
        self._spans = np.zeros((0, 3), np.int64)  # By group: where in the pool, how long, how far.
        self._used = self._head = self._end = 0

    def update(self, index: Index, scope: Scope, read: Callable[[Array], Array]) -> None:
        if self._version == index.version:
            return
        tree, self._tree, self._version = self._tree, None, -1  # If this fails, we start again.
        changed = index.steps.news(self._watch)
        heads = None if tree is None or changed is None else self._catch_up(index, changed, read)
        if tree is None or heads is None:
            tree = self._start(index, scope, read)
            heads = np.zeros(0, np.int64)
        tree.cover(index.steps.start, index.steps.count)
        tree.refresh(heads[heads >= index.steps.start])
        tree.settle(None, keep=True)
        self._tree, self._head, self._end = tree, index.head, index.steps.count
        self.list_later(partial(scope.positions, index))
        self._version = index.version

    def is_head(self, positions: Array) -> Array:
        at = positions - self.origin
        codes = self.codes.take(at, mode="clip")
        is_member = (codes >= 0) & (at >= 0) & (at < len(self.codes))
        return is_member & (self._pool.take(self._spans[codes, _FIRST], mode="clip") == positions)

    def _propose(self, generator: Array, n: int, shape: GroupShape, max_uses: int = 0) -> Array:
        assert self._tree is not None
        count, least = int(self._tree.total), (shape.size or 1) if not shape.pad else 1
        chosen = np.zeros(0, np.int64)
        for _ in range(_ROUNDS if count > max(FEW, 4 * n) else 0):
            drawn = self._by_rank(integers(generator, 0, count, 2 * n + 16))
            chosen = np.append(chosen, drawn[self._spans[drawn, _SIZE] >= least])
            if not shape.replace:
                chosen = chosen[np.sort(np.unique(chosen, return_index=True)[1])]
            if len(chosen) >= n:
                starts, sizes, _ = self._spans[chosen[:n]].T
                return lay_out(generator, self._pool, starts, sizes, shape.size)
        starts, sizes, _ = self._spans[self._by_rank(np.arange(count))].T
        return lay_out(
            generator, self._pool, *choose(generator, starts, sizes, n, shape), shape.size
        )

    def _by_rank(self, ranks: Array) -> Array:
        assert self._tree is not None
        return self.codes[self._tree.find((ranks + 0.5) / self._tree.total) - self.origin]

    def _start(self, index: Index, scope: Scope, read: Callable[[Array], Array]) -> SumTree:
        """With room for the store to turn over about once."""
        self.numbers, self.codes = {}, self.codes[:0]
        super().update(index, scope, read)
        self._version = -1
        members, edges, span = self.members, self.edges, len(self.codes)
        codes, self.codes = self.codes, index.scratch.array((2 * span + FEW,), np.int32)
        self.codes[:span], self.codes[span:] = codes, -1
        self._pool = index.scratch.array((4 * len(members) + FEW,), np.int64)
        self._pool[: len(members)], self._used = members, len(members)
        self._spans = np.zeros((len(self.numbers) + 1, 3), np.int64)
        spans = np.stack([edges[:-1], np.diff(edges), edges[1:]], axis=1)
        self._spans[self.codes_at(members[edges[:-1]])] = spans
        weigh = partial(_weigh, weakref.proxy(self))
        return SumTree(index.steps.shift, index.scratch, weigh)

    def _catch_up(
        self, index: Index, changed: Array, read: Callable[[Array], Array]
    ) -> Array | None:
        """The positions that may have begun or ceased to lead a group, or None to start again."""
        if index.steps.count - self.origin > len(self.codes):
            return None
        fresh = index.live_positions(self._end)
        codes = self.read_codes(fresh, read)
        if len(self.numbers) >= len(self._spans):
            self._spans = np.pad(self._spans, ((0, len(self.numbers)), (0, 0)))
        changed = changed[(changed >= index.head) & (changed < self._end)]
        dead = changed[index.steps.read(changed)["flags"] & LIVE == 0]
        shifts = self._spans[self.codes_at(dead), _SIZE].sum()  # Each removal shifts its group.
        if shifts > 16 * len(index):
            return None
        dead = np.append(np.arange(self._head, min(index.head, self._end)), dead)
        tables = self._pool, self._spans, self.codes, self.origin
        heirs = choosing.leave_groups(*tables, dead)
        self._used = choosing.join_groups(*tables, self._used, fresh, codes)
        return None if self._used < 0 else np.concatenate([dead, heirs, fresh])


def _weigh(groups: LargeGroups, positions: Array) -> Array:
    return groups.is_head(positions).astype(np.float64)
