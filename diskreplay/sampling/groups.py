"""Steps grouped by the value of a field."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.index.index import Index
from diskreplay.index.table import in_blocks
from diskreplay.kernels import choosing
from diskreplay.kernels.rng import fractions, integers
from diskreplay.sampling.quota import Quota
from diskreplay.sampling.reading import Reach
from diskreplay.sampling.scope import Scope
from diskreplay.schema.casts import value_bytes


class GroupShape(NamedTuple):
    """The checked options of `sample_groups`."""

    size: int | None
    pad: bool
    replace: bool


class _Listing(NamedTuple):
    members: Array
    edges: Array


class Groups:
    """Derived from the steps, and good until positions or the field's values change.

    Groups are ranked by their oldest member, so draws do not depend on when this was built.
    """

    def __init__(self) -> None:
        self.numbers: dict[bytes, int] = {}
        # The group of each position, from `origin` on.
        self.codes, self.origin = np.zeros(0, np.int32), 0
        self._version = -1
        self._listing: _Listing | Callable[[], Array] = _Listing(*np.zeros((2, 0), np.int64))

    @property
    def members(self) -> Array:
        """Group k is `members[edges[k] : edges[k + 1]]`."""
        return self._listed().members

    @property
    def edges(self) -> Array:
        return self._listed().edges

    def update(self, index: Index, scope: Scope, read: Callable[[Array], Array]) -> None:
        """Catch up with the index. `read` gives the field's values at some positions."""
        if self._version == index.version:
            return
        positions, codes = scope.positions(index), np.full(scope.hi - scope.first, -1, np.int32)
        lo, hi = max(scope.first, self.origin), min(scope.hi, self.origin + len(self.codes))
        if lo < hi:
            codes[lo - scope.first : hi - scope.first] = self.codes[
                lo - self.origin : hi - self.origin
            ]
        fresh = positions[codes[positions - scope.first] < 0]
        codes[fresh - scope.first] = self.read_codes(fresh, read)
        self.codes, self.origin, self._version = codes, scope.first, index.version
        self._listing = self._sorted(positions)

    def read_codes(self, positions: Array, read: Callable[[Array], Array]) -> Array:
        parts = in_blocks(len(positions), 256, lambda at: self._encode(read(positions[at])))
        return np.concatenate([self.codes[:0], *parts])

    def codes_at(self, positions: Array) -> Array:
        return self.codes[positions - self.origin]

    def list_later(self, positions: Callable[[], Array]) -> None:
        self._listing = positions

    def _listed(self) -> "_Listing":
        if not isinstance(self._listing, _Listing):
            self._listing = self._sorted(self._listing())
        return self._listing

    def _sorted(self, positions: Array) -> "_Listing":
        members, ranks = np.empty(len(positions), np.int64), np.full(len(self.numbers), -1)
        edges = np.zeros(len(self.numbers) + 2, np.int64)
        count = choosing.sort_by_group(positions, self.codes_at(positions), ranks, edges, members)
        return _Listing(members, edges[: count + 1])

    @classmethod
    def merged(cls, stores: list["Groups"], places: Array) -> "Groups":
        """The groups of several stores, whose members have these places, store after store."""
        result, codes = cls(), []
        for groups in stores:
            values = list(groups.numbers)
            own = groups.codes_at(groups.members[groups.edges[:-1]]).tolist()
            shared = [result.numbers.setdefault(values[at], len(result.numbers)) for at in own]
            codes.append(np.repeat(np.array(shared, np.int64), np.diff(groups.edges)))
        edges = np.append(0, np.cumsum(np.bincount(np.concatenate(codes))))
        result._listing = _Listing(places[np.concatenate(codes).argsort(kind="stable")], edges)
        return result

    def draw(self, generator: Array, n: int, shape: GroupShape, quota: Quota | None) -> Array:
        """Places of shape [n, width], with -1 on padding."""
        places = self._propose(generator, n, shape)
        if quota is None:
            return places
        rows = [row for row in places if quota.claim(row)]
        while len(rows) < n:  # The rest come from what a next call would find.
            kept = quota.left(self.members, Reach()) > 0
            if rows and not shape.replace:
                kept &= ~np.isin(
                    self.codes_at(self.members), self.codes_at(np.array([row[0] for row in rows]))
                )
            others: Groups = self._only(kept)
            rest = others._propose(generator, n - len(rows), shape, quota.most)
            rows += [row for row in rest if quota.claim(row)]
        width = shape.size or max(np.count_nonzero(row >= 0) for row in rows)
        return np.stack([np.append(row, np.full(width, -1))[:width] for row in rows])

    def _propose(self, generator: Array, n: int, shape: GroupShape, max_uses: int = 0) -> Array:
        chosen = choose(generator, self.edges[:-1], np.diff(self.edges), n, shape, max_uses)
        return lay_out(generator, self.members, *chosen, shape.size)

    def _only(self, kept: Array) -> "Groups":
        result, edges = Groups(), np.unique(np.append(0, np.cumsum(kept))[self.edges])
        result._listing = _Listing(self.members[kept], edges)
        return result

    def _encode(self, values: Array) -> Array:
        inverse = np.arange(len(values))
        if values.dtype.kind in "fc":
            values = values + 0  # So that -0.0 and 0.0 are one group.
        if values.dtype != object and values.ndim == 1:
            values, inverse = np.unique(values, return_inverse=True)
        codes = [self.numbers.setdefault(value_bytes(v), len(self.numbers)) for v in values]
        return np.array(codes, np.int32)[inverse]


def choose(
    generator: Array, starts: Array, sizes: Array, n: int, shape: GroupShape, max_uses: int = 0
) -> tuple[Array, Array]:
    """The starts and sizes of `n` of some groups."""
    size, pad, replace = shape
    if size and not pad:
        starts, sizes = starts[sizes >= size], sizes[sizes >= size]
    if len(sizes) < (1 if replace else n):
        asked = f"{n} more groups within max_uses={max_uses}" if max_uses else f"{n} groups"
        which = f" of at least {size} steps" if size and not pad else ""
        raise NotEnoughData(f"cannot draw {asked}: there are {len(sizes)}{which}")
    if replace:
        chosen = integers(generator, 0, len(sizes), n)
    else:
        chosen = fractions(generator, len(sizes)).argsort(kind="stable")[:n]
    return starts[chosen], sizes[chosen]


def lay_out(
    generator: Array, members: Array, starts: Array, sizes: Array, size: int | None
) -> Array:
    """A row for each group: all its members, or a random run of `size`."""
    if size:
        spare = np.maximum(sizes - size, 0)
        starts = starts + (fractions(generator, len(sizes)) * (spare + 1)).astype(np.int64)
    columns = np.arange(size or sizes.max())
    places = members.take(starts[:, None] + columns, mode="clip")
    return np.where(columns < sizes[:, None], places, -1)
