"""The index in a commit: capturing it, following it, and checking what was read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.index.index import SLACK, Index
from diskreplay.index.lookup import find
from diskreplay.index.table import CHANGED, Table
from diskreplay.native.intrinsics import kernel
from diskreplay.schema.field import Field
from diskreplay.storage.catalog import MAX_SEGMENTS, bounded
from diskreplay.storage.commit import Blob, Commit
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
    own = _open_tables(index, counts, mutable)
    for name, count in counts.items():
        most = MAX_SEGMENTS if name == "segments" else r.MAX_POSITIONS
        bounded(f"the length of table {name!r}", count, most)
    if any(counts[table.name] != counts["steps"] for table in index.step_tables()):
        raise ValueError("its tables disagree on the number of steps")
    if (kept_steps := index.steps.kept_by(commit)) is not None:
        index.renumber_links(kept_steps)
    changed = [np.zeros(0, np.int64)]
    for table in index.tables():
        if (kept := table.kept_by(commit)) is not None:
            table.keep(kept)
        at = table.apply(commit, counts[table.name], share)
        if table is index.steps or table is index.priorities.table:
            changed.append(at)
    index.counters[:] = [header["counters"][name] for name in r.COUNTERS]
    index.generator[0] = header["generator"]
    if own is None:
        index.priorities.highest = float(header["highest_priority"])
    index.version += 1
    _check_counts(index)
    if commit.is_snapshot:  # Its links are left to `check_links`.
        stored = index.priorities.table
        if stored and not _are_priorities(stored.data[: stored.count]):
            raise ValueError("it holds a priority that is negative or not finite")
        index.priorities.drop_tree()
        return
    start = start if kept_steps is None else int(kept_steps.sum())
    if own is not None:
        _extend_own_priorities(index, own, kept_steps, start)
    touched = np.concatenate([*changed, np.arange(start, index.steps.count)])
    _check_changes(index, touched)
    if (len(index.steps.data), index.layout) != (room, layout):
        index.priorities.drop_tree()
    else:
        index.priorities.refresh(touched)


def check_records(index: Index) -> None:
    """Kernels trust the index, so nothing in it may point out of bounds. This, with what `apply`
    checks, is enough for reading, and takes no pass over the steps."""
    streams, episodes = index.streams.data[: index.streams.count], index.episode_records()
    end, live = index.steps.count, episodes["live"] > 0
    sound = (
        np.all((streams["last"] >= -1) & (streams["last"] < end))
        and np.all((episodes["stream"] >= 0) & (episodes["stream"] < len(streams)))
        and np.all((episodes["first"][live] >= 0) & (episodes["first"][live] < end))
        and np.all((episodes["live"] >= 0) & (episodes["ended"] <= r.CUT))
        and np.all(np.diff(episodes["id"], prepend=-1, append=index.counters[r.NEXT_EPISODE]) > 0)
        and np.isin(streams["episode"][streams["ended"] == r.OPEN], episodes["id"]).all()
        and episodes["live"].sum(dtype=np.int64) == len(index)
        and np.count_nonzero(live) == index.counters[r.LIVE_EPISODES]
    )
    if not sound:
        raise ValueError("its index is not consistent")


def check_links(index: Index, tail_slots: int) -> None:
    """Check that every step agrees with its neighbours, its episode, its stream and its segment."""
    check_records(index)
    end, episodes = index.steps.count, index.episode_records()
    streams, segments = index.streams.data, index.segments.data[: index.segments.count]
    counted = episodes["live"].copy(), segments.copy()
    limits = index.head, end, index.next_id, index.segment_shift, tail_slots
    last = streams["last"][: index.streams.count]
    sound = (
        _links_hold(index.steps.data, episodes, streams, *counted, *limits)
        and not any(left.any() for left in counted)
        and np.all(index.steps.data["flags"][last[last >= 0]] & r.LIVE)
        and np.all(index.steps.data["after"][last[last >= 0]] == -1)
    )
    if not sound:
        raise ValueError("its index is not consistent")


def _check_changes(index: Index, positions: Array) -> None:
    for name in ("before", "after"):
        links = index.steps.data[name][positions]
        if not np.all((links >= -1) & (links < index.steps.count)):
            raise ValueError("its index is not consistent")
    if not _are_priorities(index.priorities.read(positions)):
        raise ValueError("it holds a priority that is negative or not finite")


def _are_priorities(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) < np.inf)


def _open_tables(
    index: Index, counts: dict[str, int], mutable: Mapping[str, Field]
) -> Table | None:
    """Start the tables that this commit is the first to have, empty: it holds all their records.

    While the writer stores no priorities, a reader's own are set aside, and returned.
    """
    priorities, own = index.priorities, None
    if not priorities.is_stored and "priorities" in counts:
        priorities.is_stored, priorities.table = (
            True,
            Table("priorities", np.float64, index.scratch),
        )
        priorities.drop_tree()
    elif not priorities.is_stored:
        own, priorities.table = priorities.table, None
    for name, field in mutable.items():
        if name not in index.mutable:
            index.mutable[name] = Table(f"fields/{name}", field.dtype, index.scratch, field.shape)
    return own


def _extend_own_priorities(index: Index, own: Table, kept: Array | None, start: int) -> None:
    """New steps get the highest priority that the reader has seen, as if it had set that."""
    if kept is not None:
        own.keep(kept)
    own.reserve(index.steps.count)
    own.count, index.priorities.table = index.steps.count, own
    own.data[start : own.count] = index.priorities.highest
    own.dirty[start : own.count] = CHANGED * (index.priorities.highest != 1)


def _check_counts(index: Index) -> None:
    end, limit, head, live, episodes = index.counters[: r.EPISODES + 1].tolist()
    ordered = 0 <= head <= end <= limit <= min(2 * end + 2**10 + SLACK, r.MAX_POSITIONS)
    matching = end == index.steps.count and index.counters.min() >= 0
    if not _are_priorities(np.array([index.priorities.highest])):
        raise ValueError("its highest priority is negative or not finite")
    if not (ordered and matching and 0 <= live <= end - head and episodes == index.episodes.count):
        raise ValueError("its counts disagree with its tables, or pass their limits")


@kernel
def _links_hold(
    steps: Array,
    episodes: Array,
    streams: Array,
    in_episode: Array,
    in_segment: Array,
    head: int,
    end: int,
    next_id: int,
    shift: int,
    tail_slots: int,
) -> bool:
    """Counts each live step off `in_episode` and `in_segment`."""
    record = -1
    for at in range(end):
        step = steps[at]
        if not (steps[at - 1].id if at else -1) < step.id < next_id:
            return False
        if not (-1 <= step.before < end and -1 <= step.after < end):
            return False
        if not step.flags & r.LIVE:
            continue
        if record < 0 or episodes[record].id != step.episode:
            record = find(episodes, len(episodes), step.episode)
        if record < 0 or at < head or step.before >= at or 0 <= step.after <= at:
            return False
        episode = episodes[record]
        if (in_episode[record] == episode.live) != (episode.first == at):
            return False
        in_episode[record] -= 1
        if step.before >= 0 and not _is_linked(steps, step.before, at):
            return False
        if step.after >= 0 and not _is_linked(steps, at, step.after):
            return False
        if step.after < 0 and streams[episode.stream].last != at:
            return False
        if in_episode[record] and (step.after < 0 or steps[step.after].episode != step.episode):
            return False
        if 0 <= step.row < len(in_segment) << shift:
            in_segment[step.row >> shift] -= 1
        elif not 0 <= step.row - TAIL < tail_slots:
            return False
    return True


@kernel
def _is_linked(steps: Array, first: int, second: int) -> bool:
    both_live = steps[first].flags & steps[second].flags & r.LIVE != 0
    return both_live and steps[first].after == second and steps[second].before == first
