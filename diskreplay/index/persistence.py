"""The index in a commit: capturing it, following it, and checking what was read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.index.index import SLACK, Index
from diskreplay.index.lookup import find
from diskreplay.index.table import Table
from diskreplay.schema.field import Field
from diskreplay.storage.commit import Blob, Commit
from diskreplay.storage.native import kernel
from diskreplay.storage.tail import TAIL


def capture(index: Index, whole: bool) -> tuple[dict[str, Any], dict[str, Blob]]:
    header = {
        "counters": dict(zip(r.COUNTERS, index.counters.tolist(), strict=True)),
        "generator": int(index.generator[0]),
        "highest_priority": index.priorities.highest,
        "tables": {table.name: table.count for table in index.tables()},
    }
    return header, {k: v for table in index.tables() for k, v in table.capture(whole).items()}


def apply(index: Index, commit: Commit, mutable: Mapping[str, Field], share: bool) -> None:
    header = commit.header["index"]
    counts: dict[str, int] = header["tables"]
    start, room, layout = index.steps.count, len(index.steps.data), index.layout
    _open_tables(index, counts, mutable)
    if (kept := index.steps.kept_by(commit)) is not None:
        index.renumber_links(kept)
    changed = [np.zeros(0, np.int64)]
    for table in index.tables():
        if (kept := table.kept_by(commit)) is not None:
            table.keep(kept)
        at = table.apply(commit, counts[table.name], share)
        if table is index.steps or table is index.priorities.table:
            changed.append(at)
    index.counters[:] = [header["counters"][name] for name in r.COUNTERS]
    index.generator[0] = header["generator"]
    index.priorities.highest = float(header["highest_priority"])
    index.version += 1
    _check_counts(index)
    if (len(index.steps.data), index.layout) != (room, layout):
        index.priorities.drop_tree()
    else:
        index.priorities.refresh(np.concatenate([*changed, np.arange(start, index.steps.count)]))


def check_links(index: Index, tail_slots: int) -> None:
    """Kernels trust the index, so nothing in it may point out of bounds."""
    streams, episodes = index.streams.data[: index.streams.count], index.episode_records()
    end, live = index.steps.count, episodes["live"] > 0
    sound = (
        np.all((streams["last"] >= -1) & (streams["last"] < end))
        and np.all((episodes["stream"] >= 0) & (episodes["stream"] < len(streams)))
        and np.all((episodes["first"][live] >= 0) & (episodes["first"][live] < end))
        and np.all((episodes["live"] >= 0) & (episodes["ended"] <= r.CUT))
        and np.all(np.diff(episodes["id"]) > 0)
        and np.isin(streams["episode"][streams["ended"] == r.OPEN], episodes["id"]).all()
        and episodes["live"].sum(dtype=np.int64) == len(index)
    )
    rows = index.segments.count << index.segment_shift
    if not sound or _live_if_sound(index.steps.data, end, episodes, rows, tail_slots) != len(index):
        raise ValueError("its index is not consistent")


def _open_tables(index: Index, counts: dict[str, int], mutable: Mapping[str, Field]) -> None:
    """Start the tables that this commit is the first to have, empty: it holds all their records."""
    priorities = index.priorities
    if not priorities.is_stored:  # A reader's own table, if any, is rebuilt when next needed.
        priorities.is_stored = "priorities" in counts
        fresh = Table("priorities", np.float64, index.scratch)
        priorities.table = fresh if priorities.is_stored else None
        priorities.drop_tree()
    for name, field in mutable.items():
        if name not in index.mutable:
            index.mutable[name] = Table(f"fields/{name}", field.dtype, index.scratch, field.shape)


def _check_counts(index: Index) -> None:
    end, limit, head, live, episodes = index.counters[: r.EPISODES + 1].tolist()
    ordered = 0 <= head <= end <= limit <= min(2 * end + 2**10 + SLACK, r.MAX_POSITIONS)
    matching = all(table.count == end for table in index.step_tables())
    if not (ordered and matching and 0 <= live <= end - head and episodes == index.episodes.count):
        raise ValueError("its counts disagree with its tables, or pass their limits")


@kernel
def _live_if_sound(steps: Array, end: int, episodes: Array, rows: int, tail_slots: int) -> int:
    live, episode = 0, -1
    for at in range(end):
        step = steps[at]
        if step.id < 0 or (at and step.id <= steps[at - 1].id):
            return -1
        if step.flags & r.LIVE:
            linked = -1 <= step.before < at and (step.after == -1 or at < step.after < end)
            if not linked or not (0 <= step.row < rows or 0 <= step.row - TAIL < tail_slots):
                return -1
            if step.episode != episode and find(episodes, len(episodes), step.episode) < 0:
                return -1
            live, episode = live + 1, step.episode
    return live
