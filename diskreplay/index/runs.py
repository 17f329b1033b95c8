"""Ordering steps into runs: consecutive steps of one episode, in consecutive rows."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import GAP_AFTER, LAST
from diskreplay.storage.native import kernel
from diskreplay.storage.segments import Plan


def successors_among(index: Index, positions: Array) -> Array:
    """For each of some sorted positions, which of them is its episode's next step, or -1."""
    steps = index.steps.data
    after = steps["after"][positions]
    found = np.minimum(np.searchsorted(positions, after), len(positions) - 1)
    unbroken = steps["flags"][positions] & (LAST | GAP_AFTER) == 0
    return np.where(unbroken & (positions[found] == after), found, -1)


def plan_segments(
    index: Index, positions: Array, sources: Array, segment_rows: int, extra_rows: bool
) -> list[Plan]:
    """Lay out the steps at sorted positions. With `extra_rows`, each run ends with one."""
    steps = index.describe(positions)
    order = steps.episodes.argsort(kind="stable")
    ends = successors_among(index, positions)[order] != np.append(order[1:], -2)
    ends &= extra_rows
    rows = np.empty(len(order), np.int64)
    _assign_rows(ends, segment_rows, extra_rows, rows)
    parts = np.split(np.arange(len(order)), np.flatnonzero(rows == 0)[1:])
    return [Plan(steps.ids[order[p]], sources[order[p]], rows[p], ends[p]) for p in parts if len(p)]


@kernel
def _assign_rows(ends: Array, segment_rows: int, extra_rows: bool, rows: Array) -> None:
    """A run that reaches the end of a segment ends there, and goes on from row 0 of the next."""
    row = 0
    for i in range(len(ends)):
        if row + extra_rows >= segment_rows:
            row = 0
        rows[i] = row
        ends[i] |= extra_rows and row + 2 == segment_rows
        row += 1 + ends[i]
