"""The values at given ranks, for each column of a table that is too long to keep."""

from collections.abc import Iterator

import numpy as np

from diskreplay.batch import Array

# Ranks are exact up to this many values, and for this many rows however wide they are.
EXACT_VALUES, EXACT_ROWS = 2**21, 2**12

_BATCH_VALUES = 2**18  # Sorted at once, which stay in the CPU's cache.
_SKETCHED_VALUES = 2**20  # Shared by the columns' sketches, within the bounds below.
_LEAST_SKETCH, _LARGEST_SKETCH = 2**14, 2**17
_SHRINKAGE = 2 / 3


class Tally:
    """Exact ranks of small whole numbers, from how often each has come."""

    def __init__(self) -> None:
        self._counts: Array = np.zeros((1, 1), np.int64)

    def add(self, values: Array) -> Array:
        """Returns the counts of these rows alone, with a row for each possible value."""
        counts = np.zeros((256**values.itemsize, values.shape[1]), np.int64)
        for start in range(0, len(values), _BATCH_VALUES):
            for own, column in zip(counts.T, values[start : start + _BATCH_VALUES].T, strict=True):
                own += np.bincount(column, minlength=len(own))
        self._counts = self._counts + counts
        return counts

    def ranked(self, ranks: Array) -> Array:
        pairs = zip(self._counts.cumsum(axis=0).T, ranks, strict=True)
        return np.array([ends.searchsorted(own, "right") for ends, own in pairs], np.float64)


class Ranks:
    """Keeps the rows while they are few, and then a sketch of each column. NaN is left out.

    `rows` is how many will come, if that is known. It spares keeping what cannot stay exact.
    """

    def __init__(self, columns: int, rows: int = 0) -> None:
        self._columns = columns
        self._batch_rows = max(_BATCH_VALUES // max(columns, 1), EXACT_ROWS)
        exact_rows = max(EXACT_VALUES // max(columns, 1), EXACT_ROWS)
        self._room = exact_rows if rows <= exact_rows else self._batch_rows
        self._held: list[Array] = []
        self._held_rows = 0
        self._sketches: list[_Sketch] = []

    def add(self, values: Array) -> None:
        dtype = np.float32 if values.dtype == np.float16 else values.dtype  # Far quicker to sort.
        for start in range(0, len(values), self._batch_rows):
            self._held.append(values[start : start + self._batch_rows].astype(dtype))
            self._held_rows += len(self._held[-1])
            if self._held_rows > self._room:
                self._sketch_held()

    def ranked(self, ranks: Array) -> Array:
        """Takes a row of ranks for each column. One that is out of range gives any value."""
        if self._sketches:
            self._sketch_held()
            pairs = zip(self._sketches, ranks, strict=True)
            return np.array([sketch.ranked(own) for sketch, own in pairs], np.float64)
        found, ranks = np.full(ranks.shape, np.nan), ranks.clip(0, self._held_rows - 1)
        for band, columns in self._sorted_bands():
            found[band] = np.take_along_axis(columns, ranks[band], axis=1)
        return found

    def _sketch_held(self) -> None:
        if not self._sketches:
            size = _SKETCHED_VALUES // max(self._columns, 1)
            size = min(max(size, _LEAST_SKETCH), _LARGEST_SKETCH)
            self._sketches = [_Sketch(size) for _ in range(self._columns)]
        for band, columns in self._sorted_bands():
            counts = (columns == columns).sum(axis=1).tolist()  # NaN sorts last.
            for sketch, column, count in zip(self._sketches[band], columns, counts, strict=True):
                sketch.add(column[:count])
        self._held, self._held_rows, self._room = [], 0, self._batch_rows - 1

    def _sorted_bands(self) -> Iterator[tuple[slice, Array]]:
        """The held columns as sorted rows, a few at a time, so that not all are copied at once."""
        width = max(_BATCH_VALUES // max(self._held_rows, 1), 1)
        for start in range(0, self._columns if self._held else 0, width):
            band = slice(start, start + width)
            columns = np.concatenate([rows[:, band] for rows in self._held]).T
            yield band, _sorted(np.ascontiguousarray(columns))


class _Sketch:
    """At most `size` of a column's values, as in the sketch of Karnin, Lang and Liberty.

    A value at level h stands for 2**h values. Moving every other value of a sorted level up shifts
    no rank by more than 2**h, whatever the values are. So low levels can be short.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._levels: list[Array] = []
        self._halvings: list[int] = []

    def add(self, ordered: Array) -> None:
        self._merge(0, ordered)
        while sum(map(len, self._levels)) > self._size:
            self._halve(self._lowest_full_level())

    def ranked(self, ranks: Array) -> Array:
        values = np.concatenate(self._levels)
        if not len(values):
            return np.full(len(ranks), np.nan)
        weights = np.repeat(2 ** np.arange(len(self._levels)), [*map(len, self._levels)])
        order = values.argsort(kind="stable")
        return values[order.take(weights[order].cumsum().searchsorted(ranks, "right"), mode="clip")]

    def _lowest_full_level(self) -> int:
        """The levels' shares add up to less than `size`, so one has more than its own."""
        share = self._size * (1 - _SHRINKAGE) * _SHRINKAGE ** (len(self._levels) - 1)
        for level, values in enumerate(self._levels[:-1]):
            if len(values) >= max(share, 2):
                return level
            share /= _SHRINKAGE
        return len(self._levels) - 1

    def _halve(self, level: int) -> None:
        # Odd and even places err in opposite directions. They take turns by the Thue-Morse
        # sequence, which needs no generator, and has no period for the data to keep step with.
        first = self._halvings[level].bit_count() % 2
        self._halvings[level] += 1
        values = self._levels[level]
        paired = len(values) // 2 * 2
        self._levels[level] = values[paired:].copy()
        self._merge(level + 1, values[first:paired:2])

    def _merge(self, level: int, ordered: Array) -> None:
        if level == len(self._levels):
            self._levels.append(ordered[:0])
            self._halvings.append(0)
        merged = np.concatenate([self._levels[level], ordered])
        self._levels[level] = _sorted(merged) if len(self._levels[level]) > 0 else merged


def _sorted(values: Array) -> Array:
    """In place. For narrow types, the stable sort is a radix sort."""
    values.sort(kind="stable" if values.itemsize <= 2 else None)
    return values
