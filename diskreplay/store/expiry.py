"""Finding the steps whose field is below a limit, without reading again those known not to be."""

from collections.abc import Callable

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import LIVE

_PAGES_AT_ONCE = 128
_UNKNOWN, _KNOWN, _EMPTY = range(3)


class Expiry:
    """Keeps the least value in each page of steps, as it will be once the stale ones are gone.

    So it must be dropped unless they are then removed.
    """

    def __init__(self, index: Index, name: str, dtype: np.dtype[np.generic]) -> None:
        self._index, self._table = index, index.mutable.get(name)
        self._watch = self._table and self._table.watch()
        self._least, self._states = np.zeros(0, dtype), np.zeros(0, np.uint8)
        self._first, self._layout = 0, index.layout  # The page at which those arrays begin.

    def stale(self, limit: float, read: Callable[[Array], Array]) -> Array:
        """Their positions. `read` gives the field's values at some."""
        self._catch_up()
        is_due = (self._states == _UNKNOWN) | ((self._states == _KNOWN) & (self._least < limit))
        due = np.flatnonzero(is_due)
        parts = np.split(due, range(_PAGES_AT_ONCE, len(due), _PAGES_AT_ONCE))
        found = np.concatenate([self._scan(rows, limit, read) for rows in parts])
        steps = self._index.steps
        self._states[(steps.count >> steps.shift) - self._first :] = _UNKNOWN  # It is yet to fill.
        return found

    def _catch_up(self) -> None:
        index, shift = self._index, self._index.steps.shift
        changed = self._table.news(self._watch) if self._table and self._watch else np.zeros(0, int)
        first, stop = index.head >> shift, -(-index.steps.count >> shift)
        is_lost = changed is None or self._layout != index.layout or first < self._first
        kept = slice(0) if is_lost else slice(first - self._first, None)
        self._least, self._states = self._least[kept], self._states[kept]
        if more := stop - first - len(self._states):
            self._least, self._states = (np.pad(a, (0, more)) for a in (self._least, self._states))
        self._first, self._layout = first, index.layout
        if changed is not None:
            rows = (changed >> shift) - first
            self._states[rows[rows >= 0]] = _UNKNOWN

    def _scan(self, rows: Array, limit: float, read: Callable[[Array], Array]) -> Array:
        steps = self._index.steps
        positions = (
            (rows + self._first << steps.shift)[:, None] + np.arange(1 << steps.shift)
        ).ravel()
        positions = positions[positions < steps.count]
        steps.load(positions)
        positions = positions[steps.column("flags", positions) & LIVE != 0]
        values = read(positions) if len(positions) else self._least[:0]
        is_stale = values < limit
        owners = (positions[~is_stale] >> steps.shift) - self._first
        starts = np.flatnonzero(np.append(True, owners[1:] != owners[:-1])[: len(owners)])
        self._states[rows], self._states[owners[starts]] = _EMPTY, _KNOWN
        if len(starts):
            self._least[owners[starts]] = np.fmin.reduceat(values[~is_stale], starts)
        return positions[is_stale]
