"""Which steps of each episode a trim keeps."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.review.motion import differs
from diskreplay.schema.field import varies
from diskreplay.store.scan import Scan


class Ends(NamedTuple):
    head: int
    tail: int

    def kept(self, source: Scan, records: Array) -> Array:
        """A start and a stop for each episode."""
        lengths = records["live"].astype(np.int64)
        return np.stack([np.full_like(lengths, self.head), lengths - self.tail], axis=1)


class Idle(NamedTuple):
    """Keeps the steps from just before the field leaves its first value to just after it reaches
    its last. Neighbouring steps are not compared, as a slow movement would pass for rest."""

    field: str
    tolerance: float

    def kept(self, source: Scan, records: Array) -> Array:
        names = source.fields([self.field])
        if any(varies(source.known_fields[name]) for name in names):
            raise UsageError(f"--idle needs numbers of one shape, which {self.field!r} is not")
        ids, lengths = source.steps(records["id"]).ids, records["live"].astype(np.int64)
        head = self._resting(source, names, ids, lengths)
        tail = self._resting(source, names, ids[::-1], lengths[::-1])[::-1]
        # The later steps of the first movement and of the last. A small one may be found from one
        # end alone, or the two may be in either order.
        first = np.where(head < lengths, head, lengths - tail)
        last = np.where(tail < lengths, lengths - tail, head)
        spans = np.stack([np.minimum(first, last) - 1, np.maximum(first, last) + 1], axis=1)
        return spans * (np.minimum(head, tail) < lengths)[:, None]

    def _resting(self, source: Scan, names: list[str], ids: Array, lengths: Array) -> Array:
        """How many steps each episode begins with that are near its first."""
        starts, counts = np.cumsum(lengths) - lengths, lengths.copy()
        carried: dict[str, Array] = {}  # The first value of an episode that spans two blocks.
        for rows, columns in source.blocks(ids, names):
            owners = starts.searchsorted(rows, "right") - 1
            origins = np.where(starts[owners] < rows[:1], 0, rows.searchsorted(starts[owners]) + 1)
            for name, column in columns.items():
                rest = np.concatenate([carried.get(name, column[:1]), column])[origins]
                is_away = differs(column, rest, self.tolerance)
                np.minimum.at(counts, owners[is_away], (rows - starts[owners])[is_away])
                carried[name] = rest[-1:]
        return counts
