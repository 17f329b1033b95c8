"""Steps grouped by the value of a field."""

from collections.abc import Callable

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.index.index import Index
from diskreplay.index.table import in_blocks
from diskreplay.native.intrinsics import kernel
from diskreplay.native.rng import fractions
from diskreplay.sampling.samplers import choose
from diskreplay.sampling.scope import Scope
from diskreplay.storage.ragged import value_bytes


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

    def draw(self, generator: Array, n: int, size: int | None, pad: bool, replace: bool) -> Array:
        """Positions of shape [n, width], with -1 on padding."""
        starts, sizes = self.edges[:-1], np.diff(self.edges)
        if size and not pad:
            starts, sizes = starts[sizes >= size], sizes[sizes >= size]
        if len(sizes) < (1 if replace else n):
            which = f" of at least {size} steps" if size and not pad else ""
            raise NotEnoughData(f"cannot draw {n} groups: there are {len(sizes)}{which}")
        chosen = choose(generator, len(sizes), n, replace)
        starts, sizes = starts[chosen], sizes[chosen]
        if size:
            spare = np.maximum(sizes - size, 0)
            starts = starts + (fractions(generator, n) * (spare + 1)).astype(np.int64)
        places = np.arange(size or sizes.max())
        members = self.members.take(starts[:, None] + places, mode="clip")
        return np.where(places < sizes[:, None], members, -1)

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
