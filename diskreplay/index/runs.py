"""Ordering steps into runs: consecutive steps of one episode, in consecutive rows."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index import lookup
from diskreplay.index.index import Index
from diskreplay.index.records import GAP_AFTER, GAP_BEFORE, LAST
from diskreplay.native.intrinsics import kernel
from diskreplay.storage import labels
from diskreplay.storage.segment import Plan

_PLACED = -2


def successors_among(index: Index, positions: Array) -> Array:
    """For each of some sorted positions, which of them is its episode's next step, or -1."""
    successors = np.empty(len(positions), np.int64)
    _find_successors(index.steps.data, positions, successors)
    return successors


class Alignment(NamedTuple):
    """Where runs may begin: in a row that equals their first step's phase, modulo `rows`."""

    phases: Array
    rows: int


def plan_segments(
    index: Index,
    positions: Array,
    sources: Array,
    segment_rows: int,
    extra_rows: bool,
    alignment: Alignment | None = None,
) -> list[Plan]:
    """Lay out the steps at sorted positions. With `extra_rows`, each run ends with one."""
    order, rows = np.empty((2, len(positions)), np.int64)
    ends, successors = np.empty(len(positions), bool), successors_among(index, positions)
    phases, multiple = alignment or (np.zeros(len(positions), np.int64), 1)
    _lay_out(
        successors, phases, min(multiple, segment_rows), segment_rows, extra_rows, order, rows, ends
    )
    ids, sources = index.describe(positions).ids[order], sources[order]
    edges = [*np.flatnonzero(np.diff(rows // segment_rows, prepend=-1)).tolist(), len(rows)]
    rows %= segment_rows
    return [Plan(ids[a:b], sources[a:b], rows[a:b], ends[a:b]) for a, b in pairwise(edges)]


def label_steps(index: Index, ids: Array, rows: Array) -> Array:
    """The lines of the label of a segment that holds these live steps at these rows."""
    lines = np.empty((len(labels.LINES), len(ids)), np.int64)
    lines[labels.ID], lines[labels.ROW] = ids, rows
    positions = index.find(ids)
    lookup.load_along(index.steps, positions, 1, False, GAP_BEFORE)
    _label_from_steps(index.steps.data, positions, lines)
    episodes = lookup.sorted_table(index.episodes, lines[labels.EPISODE])
    _label_from_episodes(*episodes, lines)
    return lines


@kernel
def _label_from_steps(steps: Array, positions: Array, lines: Array) -> None:
    for i in range(len(positions)):
        step = steps[positions[i]]
        is_linked = step.before >= 0 and not step.flags & GAP_BEFORE
        lines[labels.PREVIOUS, i] = steps[step.before].id if is_linked else -1
        lines[labels.EPISODE, i], lines[labels.FLAGS, i] = step.episode, step.flags


@kernel
def _label_from_episodes(
    episodes: Array, fences: Array, shift: int, start: int, count: int, lines: Array
) -> None:
    known, record = -1, start
    for i in range(lines.shape[1]):
        if lines[labels.EPISODE, i] != known:
            known = lines[labels.EPISODE, i]
            record = max(lookup.find(episodes, fences, shift, start, count, known), start)
        lines[labels.STREAM, i] = episodes[record].stream
        lines[labels.ENDED, i] = episodes[record].ended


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
    successors: Array,
    phases: Array,
    multiple: int,
    segment_rows: int,
    extra_rows: bool,
    order: Array,
    rows: Array,
    ends: Array,
) -> None:
    """Rows count on through the segments. A run that reaches the end of one goes on in the next."""
    filled = row = 0
    room = segment_rows
    for first in range(len(successors)):
        step = first
        while step >= 0 and successors[step] != _PLACED:
            following, successors[step] = successors[step], _PLACED
            row += (phases[step] - row) % multiple if step == first else 0
            if row + extra_rows >= room:
                row = room + min(phases[step] % multiple, segment_rows - 1 - extra_rows)
                room += segment_rows
            order[filled], rows[filled] = step, row
            ends[filled] = extra_rows and (following < 0 or row + 2 == room)
            row += 1 + ends[filled]
            filled, step = filled + 1, following
