"""Records that commits have changed in pages that are not loaded."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array


class _Run(NamedTuple):
    positions: Array
    records: Array


class Patches:
    """Sorted runs, oldest first. Each is at least twice as long as the next, so there are few."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    def add(self, positions: Array, records: Array) -> None:
        runs = self._runs
        if len(positions):
            runs.append(_Run(positions, records))
        while len(runs) > 1 and 2 * len(runs[-1].positions) > len(runs[-2].positions):
            positions, records = map(np.concatenate, zip(runs.pop(-2), runs.pop(), strict=True))
            order = positions.argsort(kind="stable")
            order = order[np.append(np.diff(positions[order]) != 0, True)]
            runs.append(_Run(positions[order], records[order]))

    def without(self, lo: int, hi: int) -> "Patches":
        """These, less the records in a range of positions."""
        rest = Patches()
        for run in self._runs:
            first, stop = run.positions.searchsorted([lo, hi])
            if first < stop:
                run = _Run(*(np.concatenate([each[:first], each[stop:]]) for each in run))
            rest._runs += [run] * (len(run.positions) > 0)
        return rest

    def lay_over(self, data: Array, starts: Array, length: int) -> None:
        """Write the records that lie in the stretches of a `length` from these `starts`."""
        for positions, records in self._runs:
            first = positions.searchsorted(starts)
            counts = positions.searchsorted(starts + length) - first
            chosen = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
            data[positions[chosen]] = records[chosen]

    def copy_to(self, wanted: Array, rows: Array, out: Array) -> None:
        """Put the records at the `wanted` positions in those `rows` of `out`."""
        for positions, records in self._runs:
            found = np.minimum(positions.searchsorted(wanted), len(positions) - 1)
            is_here = positions[found] == wanted
            out[rows[is_here]] = records[found[is_here]]
