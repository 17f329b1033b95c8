"""Ordering steps into runs: consecutive steps of one episode, in consecutive rows."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import GAP_BEFORE
from diskreplay.kernels import runs
from diskreplay.storage import labels
from diskreplay.storage.segment import Plan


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
    phases, multiple = alignment or (np.zeros(len(positions), np.int64), 1)
    successors, multiple = (
        runs.successors_among(index.steps, positions),
        min(multiple, segment_rows),
    )
    order, rows, ends = runs.lay_out(successors, phases, multiple, segment_rows, extra_rows)
    ids, sources = index.describe(positions).ids[order], sources[order]
    edges = [*np.flatnonzero(np.diff(rows // segment_rows, prepend=-1)).tolist(), len(rows)]
    rows %= segment_rows
    return [Plan(ids[a:b], sources[a:b], rows[a:b], ends[a:b]) for a, b in pairwise(edges)]


def label_steps(index: Index, ids: Array, rows: Array) -> Array:
    """The lines of the label of a segment that holds these live steps at these rows."""
    lines = np.empty((len(labels.LINES), len(ids)), np.int64)
    lines[labels.ID], lines[labels.ROW] = ids, rows
    positions = index.find(ids)
    index.steps.load_along(positions, 1, False, GAP_BEFORE)
    episodes = lines[labels.EPISODE]
    runs.label_steps(index.steps, positions, episodes, lines[labels.PREVIOUS], lines[labels.FLAGS])
    index.episodes.load_ids(episodes)
    runs.label_episodes(index.episodes, episodes, lines[labels.STREAM], lines[labels.ENDED])
    return lines
