"""Ordering steps into runs, and labelling them."""

from typing import Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import (
    i64,
)

cnp.import_array()

_PLACED = cython.declare(i64, -2)


def successors_among(table: Any, positions: cnp.ndarray) -> Any:
    """For each of some sorted positions, which of them is its episode's next step, or -1."""
    count = n.size_of(positions)
    result = n.new_array(count, cnp.NPY_INT64)
    steps, at, out = n.view_of(table), n.ints(positions), n.ints(result)
    for i in range(count):
        after, out[i] = n.later(steps, at[i], False), -1
        if after > at[i]:
            # Where no position in between is missing, the upper bound is the answer.
            lo: i64 = i
            hi: i64 = min(i + after - at[i], count - 1)
            while at[hi] > after and hi - lo > 1:
                middle: i64 = (lo + hi) >> 1
                lo, hi = (middle, hi) if at[middle] < after else (lo, middle)
            out[i] = hi if at[hi] == after else -1
    return result


def lay_out(
    successors: cnp.ndarray, phases: cnp.ndarray, multiple: i64, segment_rows: i64, extra: i64
) -> Any:
    """The steps' order, their rows, and which are followed by an `extra` row that ends their run.

    Rows count on through the segments. A run that reaches the end of one goes on in the next.
    """
    count = n.size_of(successors)
    result = [n.new_array(count, kind) for kind in (cnp.NPY_INT64, cnp.NPY_INT64, cnp.NPY_BOOL)]
    order, rows, ends = n.ints(result[0]), n.ints(result[1]), n.bytes_of(result[2])
    successor, phase, room = n.ints(successors), n.ints(phases), segment_rows
    filled: i64 = 0
    row: i64 = 0
    for first in range(count):
        step = first
        while step >= 0 and successor[step] != _PLACED:
            following, successor[step] = successor[step], _PLACED
            row += (phase[step] - row) & (multiple - 1) if step == first else 0
            if row + extra >= room:
                row = room + min(phase[step] % multiple, segment_rows - 1 - extra)
                room += segment_rows
            order[filled], rows[filled] = step, row
            ends[filled] = extra and (following < 0 or row + 2 == room)
            row += 1 + ends[filled]
            filled, step = filled + 1, following
    return result


def label_lines(index: Any, positions: cnp.ndarray) -> Any:
    """A row for each step, with the lines of storage/labels.py. `ROW` is left to the caller."""
    count = n.size_of(positions)
    result = n.new_array(7 * count, cnp.NPY_INT64)
    steps, known, at = n.view_of(index.steps), n.sorted_of(index.episodes), n.ints(positions)
    lines = cython.cast(cython.pointer[n.Line], n.ints(result))
    for i in range(count):
        step, line = n.step_at(steps, at[i]), lines + i
        episode = n.episode_at(known.table, max(n.find(known, step.episode), known.table.start))
        is_linked: cython.bint = step.before >= 0 and not step.flags & n.GAP_BEFORE
        line.id, line.episode, line.flags = step.id, step.episode, step.flags
        line.previous = n.id_at(steps, step.before) if is_linked else -1
        line.stream, line.ended = episode.stream, episode.ended
    return result.reshape(count, 7)
