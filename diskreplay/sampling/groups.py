"""Steps grouped by the value of a field."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.index.index import Index
from diskreplay.index.records import LIVE
from diskreplay.index.table import in_blocks
from diskreplay.kernels import choosing
from diskreplay.kernels.rng import fractions, integers
from diskreplay.sampling.quota import Quota
from diskreplay.sampling.reading import Reach, checked_length
from diskreplay.sampling.scope import Scope
from diskreplay.sampling.scope_tree import ScopeTree
from diskreplay.schema.casts import value_bytes

# Up to this many groups, a draw lists them all, however large the store is.
FEW = 256

_ROUNDS = 4
_FIRST, _SIZE = range(2)
_NO_CODES = np.full(1, -1, np.int32)


class GroupShape(NamedTuple):
    """The checked options of `sample_groups`."""

    size: int | None
    pad: bool
    replace: bool
    is_oldest: bool

    @classmethod
    def checked(cls, size: Any, pad: bool, replace: bool, order: Any) -> "GroupShape":
        is_oldest = checks.one_of("order", order, ("random", "oldest")) == "oldest"
        if is_oldest and replace:
            raise UsageError("order='oldest' takes each group once, so it cannot have replace=True")
        return cls(None if size is None else checked_length("size", size), pad, replace, is_oldest)

    @property
    def least(self) -> int:
        """The size of the smallest group that may be drawn."""
        return 1 if self.pad else self.size or 1


class Listing(NamedTuple):
    """Some groups, ranked by their oldest member. Each is a run of `members`."""

    members: Array
    starts: Array
    sizes: Array

    @classmethod
    def of(cls, places: Array, codes: Array, limit: int) -> "Listing":
        """From sorted places, and a code below `limit` for each one's value. It has no gaps."""
        members, ranks = np.empty(len(places), np.int64), np.full(limit, -1)
        edges = np.zeros(limit + 2, np.int64)
        count = choosing.sort_by_group(places, codes, ranks, edges, members)
        return cls(members, edges[:count], np.diff(edges[: count + 1]))

    def only(self, kept: Array) -> "Listing":
        """With only the marked members of a listing that has no gaps."""
        sizes = np.add.reduceat(kept, self.starts, dtype=np.int64)
        return Listing(self.members[kept], (sizes.cumsum() - sizes)[sizes > 0], sizes[sizes > 0])

    def draw(self, generator: Array, n: int, shape: GroupShape, max_uses: int = 0) -> Array:
        """Places of shape [n, width], with -1 on padding."""
        (members, starts, sizes), (size, pad, replace, is_oldest) = self, shape
        if size and not pad:
            starts, sizes = starts[sizes >= size], sizes[sizes >= size]
        if len(sizes) < (1 if replace else n):
            asked = f"{n} more groups within max_uses={max_uses}" if max_uses else f"{n} groups"
            which = f" of at least {size} steps" if size and not pad else ""
            raise NotEnoughData(f"cannot draw {asked}: there are {len(sizes)}{which}")
        if is_oldest:
            chosen = _lowest(members[starts], n)
        elif replace:
            chosen = integers(generator, 0, len(sizes), n)
        else:
            chosen = _lowest(fractions(generator, len(sizes)), n)
        return Listing(members, starts[chosen], sizes[chosen]).lay_out(generator, shape)

    def lay_out(self, generator: Array, shape: GroupShape) -> Array:
        """A row for each group: all its members, or a run of `size`, which is random or oldest."""
        (members, starts, sizes), size = self, shape.size
        if size and not shape.is_oldest:
            spare = np.maximum(sizes - size, 0)
            starts = starts + (fractions(generator, len(sizes)) * (spare + 1)).astype(np.int64)
        columns = np.arange(size or sizes.max())
        places = members.take(starts[:, None] + columns, mode="clip")
        return np.where(columns < sizes[:, None], places, -1)


class Groups(ScopeTree):
    """Good until positions or the field's values change. `read` gives those at some positions.

    Each group's members lie in order in a *pool*, where it moves on once it outgrows its room. The
    tree has a leaf of 1 at each group's oldest member, and so finds a group by its rank.

    Attributes:
        values: the code of each value that has been seen.
    """

    def __init__(self, index: Index, read: Callable[[Array], Array]) -> None:
        super().__init__(index)
        self.values: dict[bytes, int] = {}
        self._read, self._used = read, 0
        self._codes = _NO_CODES  # By position from `origin` on. Both ends stay -1, for no group.
        self._version: object = None
        self._listing: Listing | None = None

    def update(self, scope: Scope, version: object) -> None:
        if self._version != version:
            self._version = self._listing = None
            self._heads, self._version = self.tree(scope), version

    def codes_at(self, positions: Array) -> Array:
        return self._codes.take(positions - self.origin, mode="clip")

    def draw(
        self, generator: Array, n: int, shape: GroupShape, quota: Quota | None, is_large: bool
    ) -> Array:
        if shape.is_oldest:
            places: Array | None = self._oldest(n, shape.least).draw(generator, n, shape)
        else:
            places = self._by_rejection(generator, n, shape) if is_large else None
        if places is None:
            self._listing = self._listing or self._listed(self._by_rank(np.arange(self._count)))
            places = self._listing.draw(generator, n, shape)
        return places if quota is None else self._within(quota, places, generator, shape)

    def whole(self, positions: Array) -> Array:
        """The positions of all the members of these steps' groups."""
        members, starts, sizes = self._listed(np.unique(self.codes_at(positions)))
        return members[np.arange(sizes.sum()) + (starts - (sizes.cumsum() - sizes)).repeat(sizes)]

    def weigh(self, positions: Array) -> Array:
        codes = self.codes_at(positions)
        oldest = self._pool.take(self._spans.take(codes, axis=0)[:, _FIRST], mode="clip")
        return ((codes >= 0) & (oldest == positions)).astype(np.float64)

    def start(self) -> None:
        """With room for the steps to turn over about once."""
        scope, scratch = self.scope, self.index.scratch
        if len(self.values) > 2 * scope.size:  # Most of them are no step's any more.
            self.values, self._codes = {}, _NO_CODES
        positions = scope.positions(self.index)
        own = self.codes_at(positions)
        own[own < 0] = self._read_codes(positions[own < 0])
        codes = scratch.array((2 * (scope.hi - scope.first) + FEW,), np.int32)
        codes[:], origin = -1, scope.first - 1
        codes[positions - origin] = own
        self._codes, self.origin = codes, origin
        members, starts, sizes = Listing.of(positions, own, len(self.values))
        self._pool = scratch.array((4 * len(members) + FEW,), np.int64)
        self._pool[: len(members)], self._used = members, len(members)
        self._spans = np.zeros((len(self.values) + 1, 3), np.int64)  # Where, how long, how far.
        self._spans[self.codes_at(members[starts])] = np.stack([starts, sizes, starts + sizes], 1)

    def follow(self, changed: Array, passed: Array, before: Scope) -> Array | None:
        scope = self.scope
        if scope.first < before.first or scope.hi - self.origin >= len(self._codes):
            return None
        changed = changed[changed.searchsorted(scope.first) :]
        if scope.members is None:
            is_in = self.index.describe(changed).flags & LIVE != 0
        else:
            is_in = scope.holds(changed)
        dead, fresh = changed[~is_in], changed[is_in & (changed >= before.hi)]
        if len(dead) and self._spans[self.codes_at(dead), _SIZE].sum() > 16 * scope.size:
            return None  # Each removal would shift its group.
        codes, dead = self._read_codes(fresh), np.concatenate([passed, dead])
        if len(self.values) >= len(self._spans):
            self._spans = np.pad(self._spans, ((0, len(self.values)), (0, 0)))
        tables = self._pool, self._spans, self._codes, self.origin
        heirs = choosing.leave_groups(*tables, dead)
        self._used = choosing.join_groups(*tables, self._used, fresh, codes)
        return None if self._used < 0 else np.concatenate([dead, heirs, fresh])

    @property
    def _count(self) -> int:
        return int(self._heads.total)

    def _by_rank(self, ranks: Array) -> Array:
        return self.codes_at(self._heads.find((ranks + 0.5) / self._count))

    def _listed(self, codes: Array) -> Listing:
        spans = self._spans.take(codes, axis=0)
        return Listing(self._pool, spans[:, _FIRST], spans[:, _SIZE])

    def _oldest(self, n: int, least: int) -> Listing:
        """Enough of the oldest groups that `n` have `least` members, or else all."""
        count = 2 * n
        while True:
            listing = self._listed(self._by_rank(np.arange(min(count, self._count))))
            if count >= self._count or np.count_nonzero(listing.sizes >= least) >= n:
                return listing
            count *= 4

    def _by_rejection(self, generator: Array, n: int, shape: GroupShape) -> Array | None:
        """None if there are few groups, or a few rounds find too few that fit."""
        least, chosen = shape.least, np.zeros(0, np.int64)
        for _ in range(_ROUNDS if self._count > max(FEW, 4 * n) else 0):
            drawn = self._by_rank(integers(generator, 0, self._count, 2 * n + 16))
            chosen = np.append(chosen, drawn[self._spans[drawn, _SIZE] >= least])
            if not shape.replace:
                chosen = chosen[np.sort(np.unique(chosen, return_index=True)[1])]
            if len(chosen) >= n:
                return self._listed(chosen[:n]).lay_out(generator, shape)
        return None

    def _within(self, quota: Quota, places: Array, generator: Array, shape: GroupShape) -> Array:
        """Claim the rows. In place of those that do not fit, draw what a next call would find."""
        rows, listing = [row for row in places if quota.claim(row)], None
        while missing := len(places) - len(rows):
            if listing is None:
                positions = self.scope.positions(self.index)
                listing = Listing.of(positions, self.codes_at(positions), len(self.values))
            kept = quota.left(listing.members, Reach()) > 0
            if rows and not shape.replace:
                taken = self.codes_at(np.array([row[0] for row in rows]))
                kept &= ~np.isin(self.codes_at(listing.members), taken)
            rest = listing.only(kept).draw(generator, missing, shape, quota.most)
            rows += [row for row in rest if quota.claim(row)]
        if shape.is_oldest:
            rows.sort(key=lambda row: row[0])
        width = shape.size or max(np.count_nonzero(row >= 0) for row in rows)
        return np.stack([np.append(row, np.full(width, -1))[:width] for row in rows])

    def _read_codes(self, positions: Array) -> Array:
        parts = in_blocks(len(positions), 256, lambda at: self._encode(self._read(positions[at])))
        return np.concatenate([_NO_CODES[:0], *parts])

    def _encode(self, values: Array) -> Array:
        inverse = np.arange(len(values))
        if values.dtype.kind in "fc":
            values = values + 0  # So that -0.0 and 0.0 are one group.
        if values.dtype != object and values.ndim == 1 and len(values) > 16:
            values, inverse = np.unique(values, return_inverse=True)
            keys = values.view(f"V{values.itemsize}").tolist()
        else:
            keys = map(value_bytes, values)
        known = self.values
        return np.array([known.setdefault(key, len(known)) for key in keys], np.int32)[inverse]


def _lowest(keys: Array, count: int) -> Array:
    """The first of a stable `argsort`, without sorting the rest."""
    low = np.flatnonzero(keys <= np.partition(keys, count - 1)[count - 1])
    return low[keys[low].argsort(kind="stable")[:count]]
