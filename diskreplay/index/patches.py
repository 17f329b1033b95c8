"""Records that commits have changed in pages that are not loaded."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.kernels.tables import move_records
from diskreplay.native.sparse import Scratch


class _Run(NamedTuple):
    """The record for each position is in one of the `rows` of `records`."""

    positions: Array
    rows: Array
    records: Array


class Patches:
    """Sorted runs, oldest first. Each is at least twice as long as the next, so there are few."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._runs: list[_Run] = []

    def add(self, positions: Array, rows: Array, records: Array) -> None:
        parts, runs = [_Run(positions, rows, records)], self._runs.copy()
        while runs and 2 * sum(len(part.rows) for part in parts) > len(runs[-1].rows):
            parts.insert(0, runs.pop())
        merged = np.sort(np.concatenate([part.positions for part in parts]), kind="stable")
        merged = merged[np.diff(merged, prepend=-1) != 0]
        copies = self._scratch.array((len(merged), *records.shape[1:]), records.dtype)
        for part in parts:
            move_records(copies, merged.searchsorted(part.positions), part.records, part.rows)
        self._runs = [*runs, _Run(merged, np.arange(len(merged)), copies)]

    def without(self, lo: int, hi: int) -> "Patches":
        """These, less the records in a range of positions."""
        rest = Patches(self._scratch)
        for positions, rows, records in self._runs:
            if (gone := slice(*positions.searchsorted([lo, hi]))).start < gone.stop:
                positions, rows = np.delete(positions, gone), np.delete(rows, gone)
            rest._runs += [_Run(positions, rows, records)] * (len(rows) > 0)
        return rest

    def lay_over(self, data: Array, base: int, starts: Array, length: int) -> None:
        """Write the records that lie in the stretches of a `length` from these `starts`."""
        for positions, rows, records in self._runs:
            first = positions.searchsorted(starts)
            counts = positions.searchsorted(starts + length) - first
            chosen = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
            move_records(data, positions[chosen] - base, records, rows[chosen])

    def copy_to(self, wanted: Array, places: Array, out: Array) -> None:
        """Put the records at the `wanted` positions in those `places` of `out`."""
        for positions, rows, records in self._runs:
            found = np.minimum(positions.searchsorted(wanted), len(positions) - 1)
            is_here = positions[found] == wanted
            move_records(out, places[is_here], records, rows[found[is_here]])
