"""Ordering steps into runs: consecutive steps of one episode, in consecutive rows."""

from itertools import pairwise

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import GAP_AFTER, LAST
from diskreplay.native.intrinsics import kernel
from diskreplay.storage.segment import Plan

_PLACED = -2


def successors_among(index: Index, positions: Array) -> Array:
    """For each of some sorted positions, which of them is its episode's next step, or -1."""
    successors = np.empty(len(positions), np.int64)
    _find_successors(index.steps.data, positions, successors)
    return successors


def plan_segments(
    index: Index, positions: Array, sources: Array, segment_rows: int, extra_rows: bool
) -> list[Plan]:
    """Lay out the steps at sorted positions. With `extra_rows`, each run ends with one."""
    order, rows = np.empty((2, len(positions)), np.int64)
    ends = np.empty(len(positions), bool)
    _lay_out(successors_among(index, positions), segment_rows, extra_rows, order, rows, ends)
    ids, sources = index.describe(positions).ids[order], sources[order]
    edges = [*np.flatnonzero(rows == 0).tolist(), len(rows)]
    return [Plan(ids[a:b], sources[a:b], rows[a:b], ends[a:b]) for a, b in pairwise(edges)]


@kernel
def _find_successors(steps: Array, positions: Array, successors: Array) -> None:
    for i in range(len(positions)):
        step = steps[positions[i]]
        successors[i] = -1
        if step.after < 0 or step.flags & (LAST | GAP_AFTER):
            continue
        # Where no position in between is missing, the upper bound is the answer.
        lo, hi = i, min(i + step.after - positions[i], len(positions) - 1)
        while positions[hi] > step.after and hi - lo > 1:
            middle = (lo + hi) >> 1
            lo, hi = (middle, hi) if positions[middle] < step.after else (lo, middle)
        if positions[hi] == step.after:
            successors[i] = hi


@kernel
def _lay_out(
    successors: Array, segment_rows: int, extra_rows: bool, order: Array, rows: Array, ends: Array
) -> None:
    """A run that reaches the end of a segment ends there, and goes on from row 0 of the next."""
    filled = row = 0
    for first in range(len(successors)):
        step = first
        while step >= 0 and successors[step] != _PLACED:
            following, successors[step] = successors[step], _PLACED
            if row + extra_rows >= segment_rows:
                row = 0
            order[filled], rows[filled] = step, row
            ends[filled] = extra_rows and (following < 0 or row + 2 == segment_rows)
            row += 1 + ends[filled]
            filled, step = filled + 1, following
