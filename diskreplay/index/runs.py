"""Ordering steps into runs: consecutive steps of one episode, in consecutive rows."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import GAP_BEFORE
from diskreplay.kernels import runs
from diskreplay.storage.labels import ID, ROW, STREAM, Label
from diskreplay.storage.segment import Plan


class Alignment(NamedTuple):
    """Where runs may begin: in a row that equals their first step's phase, modulo `rows`."""

    phases: Array
    rows: int


def label_lines(index: Index, positions: Array) -> Array:
    """The lines of a label for some live steps, but for their rows."""
    index.steps.load_along(positions, 1, False, GAP_BEFORE)
    if index.episodes.absent:
        index.episodes.load_ids(index.steps.column("episode", positions))
    return runs.label_lines(index, positions).T


def plan_segments(
    label: Label,
    successors: Array,
    sources: Array,
    segment_rows: int,
    extra_rows: bool,
    alignment: Alignment | None = None,
) -> list[Plan]:
    """Lay out the steps of a label, and divide it. With `extra_rows`, each run ends with one.

    It does not need the index, and so no lock.
    """
    phases, multiple = alignment or (np.zeros(len(sources), np.int64), 1)
    multiple = min(multiple, segment_rows)
    order, rows, ends = runs.lay_out(successors, phases, multiple, segment_rows, extra_rows)
    firsts = np.arange(0, rows[-1] + 1 if len(rows) else 0, segment_rows)
    ids, sources, plans = label.steps[ID][order], sources[order], []
    for a, b in pairwise([*np.unique(rows.searchsorted(firsts)).tolist(), len(rows)]):
        rows[a:b] %= segment_rows
        own = partial(_part, label, order[a:b], rows[a:b])
        plans.append(Plan(ids[a:b], sources[a:b], rows[a:b], ends[a:b], own))
    return plans


def _part(label: Label, chosen: Array, rows: Array) -> Label:
    lines, names = label.steps.T.take(chosen, axis=0).T, label.about["streams"]
    lines[ROW] = rows
    streams = {key: names[key] for key in stream_keys(lines) if key in names}
    return Label(lines, label.about | {"streams": streams})


def stream_keys(lines: Array) -> list[str]:
    return list(map(str, np.bincount(lines[STREAM]).nonzero()[0].tolist()))
