"""Steps grouped by the value of a field."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.index.index import Index
from diskreplay.index.table import in_blocks
from diskreplay.native.intrinsics import kernel
from diskreplay.native.rng import fractions, integers
from diskreplay.sampling.quota import Quota
from diskreplay.sampling.scope import Scope
from diskreplay.sampling.window import Reach
from diskreplay.schema.casts import value_bytes


class GroupShape(NamedTuple):
    """The checked options of `sample_groups`."""

    size: int | None
    pad: bool
    replace: bool


class Groups:
    """Derived from the steps, and good until positions or the field's values change.

    Groups are ranked by their oldest member, so draws do not depend on when this was built.
    """

    def __init__(self) -> None:
        self.numbers: dict[bytes, int] = {}
        self.codes = np.zeros(0, np.int32)  # Each position's group.
        self._version = -1
        self.members = self.edges = np.zeros(0, np.int64)

    def update(self, index: Index, scope: Scope, read: Callable[[Array], Array]) -> None:
        """Catch up with the index. `read` gives the field's values at some positions."""
        if self._version == index.version:
            return
        positions = scope.positions(index)
        codes = np.pad(self.codes, (0, index.steps.count - len(self.codes)), constant_values=-1)
        fresh = positions[codes[positions] < 0]
        in_blocks(len(fresh), 256, lambda at: codes.put(fresh[at], self._encode(read(fresh[at]))))
        self.codes, self.members = codes, np.empty(len(positions), np.int64)
        ranks = np.full(len(self.numbers), -1, np.int64)
        edges = np.zeros(len(self.numbers) + 2, np.int64)
        count = _sort_by_group(positions, codes, ranks, edges, self.members)
        self.edges, self._version = edges[: count + 1], index.version

    @classmethod
    def merged(cls, stores: list["Groups"], places: Array) -> "Groups":
        """The groups of several stores, whose members have these places, store after store."""
        result, codes = cls(), []
        for groups in stores:
            values = list(groups.numbers)
            own = groups.codes[groups.members[groups.edges[:-1]]].tolist()
            shared = [result.numbers.setdefault(values[at], len(result.numbers)) for at in own]
            codes.append(np.repeat(np.array(shared, np.int64), np.diff(groups.edges)))
        result.members = places[np.concatenate(codes).argsort(kind="stable")]
        result.edges = np.append(0, np.cumsum(np.bincount(np.concatenate(codes))))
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
                kept &= ~np.isin(self.codes[self.members], self.codes[[row[0] for row in rows]])
            others: Groups = self._only(kept)
            rest = others._propose(generator, n - len(rows), shape, quota.most)
            rows += [row for row in rest if quota.claim(row)]
        width = shape.size or max(np.count_nonzero(row >= 0) for row in rows)
        return np.stack([np.append(row, np.full(width, -1))[:width] for row in rows])

    def _propose(self, generator: Array, n: int, shape: GroupShape, max_uses: int = 0) -> Array:
        (size, pad, replace), starts, sizes = shape, self.edges[:-1], np.diff(self.edges)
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
        starts, sizes = starts[chosen], sizes[chosen]
        if size:
            spare = np.maximum(sizes - size, 0)
            starts = starts + (fractions(generator, n) * (spare + 1)).astype(np.int64)
        columns = np.arange(size or sizes.max())
        members = self.members.take(starts[:, None] + columns, mode="clip")
        return np.where(columns < sizes[:, None], members, -1)

    def _only(self, kept: Array) -> "Groups":
        result = Groups()
        result.members = self.members[kept]
        result.edges = np.unique(np.append(0, np.cumsum(kept))[self.edges])
        return result

    def _encode(self, values: Array) -> Array:
        inverse = np.arange(len(values))
        if values.dtype.kind in "fc":
            values = values + 0  # So that -0.0 and 0.0 are one group.
        if values.dtype != object and values.ndim == 1:
            values, inverse = np.unique(values, return_inverse=True)
        codes = [self.numbers.setdefault(value_bytes(v), len(self.numbers)) for v in values]
        return np.array(codes, np.int32)[inverse]


@kernel
def _sort_by_group(positions: Array, codes: Array, ranks: Array, edges: Array, out: Array) -> int:
    """A counting sort. Group k ends up in `out[edges[k] : edges[k + 1]]`."""
    count = 0
    for at in positions:
        if ranks[codes[at]] < 0:
            ranks[codes[at]] = count
            count += 1
        edges[ranks[codes[at]] + 2] += 1
    for rank in range(count):
        edges[rank + 2] += edges[rank + 1]
    for at in positions:
        out[edges[ranks[codes[at]] + 1]] = at
        edges[ranks[codes[at]] + 1] += 1
    return count
