"""The index in a commit: capturing it, following it, and checking what was read."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.index.index import SLACK, Index, are_needed
from diskreplay.index.priorities import Scale, are_priorities, pad_like
from diskreplay.index.table import Applied, Table
from diskreplay.kernels import tables
from diskreplay.schema.field import table_dtype
from diskreplay.schema.schema import Schema
from diskreplay.storage.catalog import MAX_SEGMENTS, bounded
from diskreplay.storage.commit import Blob, Commit, blaming


class _Header(NamedTuple):
    """What a commit's header says of the index."""

    counts: dict[str, int]
    counters: Array
    generator: Array
    highest_priority: float
    masses: Scale | None

    @classmethod
    def of(cls, commit: Commit) -> "_Header":
        stored = commit.header["index"]
        counts = {"steps": stored["tables"]["steps"], **stored["tables"]}
        for name, count in counts.items():
            most = MAX_SEGMENTS if name == "segments" else r.MAX_POSITIONS
            bounded(f"the length of table {name!r}", count, most)
        return cls(
            counts,
            np.array([int(stored["counters"][name]) for name in r.COUNTERS], np.int64),
            np.array([int(stored["generator"])], np.uint64),
            float(stored["highest_priority"]),
            None if stored.get("masses") is None else Scale(*map(float, stored["masses"])),
        )


def capture(index: Index, whole: bool) -> tuple[dict[str, Any], dict[str, Blob]]:
    listed = [t for t in index.tables() if t.count or t.generation or not _is_summary(t.name)]
    header = {
        "counters": dict(zip(r.COUNTERS, index.counters.tolist(), strict=True)),
        "generator": int(index.generator[0]),
        "highest_priority": index.priorities.highest,
        "tables": {table.name: table.count for table in listed},
        "paged": {table.name: table.start for table in listed if table.is_paged},
        "generations": {table.name: table.generation for table in listed if table.generation},
        "masses": index.priorities.stored_scale,
    }
    return header, {k: v for table in listed for k, v in table.capture(whole).items()}


def apply(index: Index, commit: Commit, schema: Schema | None) -> None:
    """Follow a delta, or a snapshot of the same generation of steps. No page is read."""
    with blaming(commit):
        header = _Header.of(commit)
    own = _open_tables(index, header.counts, schema)
    if any(
        header.counts.get(table.name) != header.counts["steps"] for table in index.step_tables()
    ):
        raise commit.damaged("its tables disagree on the number of steps")
    _reset_tables(index, commit)
    if (kept_steps := index.steps.kept_by(commit)) is not None:
        index.renumber_links(kept_steps)
    changes = {table: _apply_table(table, commit) for table in index.tables()}
    index.counters[:], index.generator[:] = header.counters, header.generator
    if own is None:
        index.priorities.highest = header.highest_priority
    index.version += 1
    with blaming(commit):
        _check_counts(index, header)
        _check_changes(index, changes)
    fresh = None if own is None else _extend_own_priorities(index, own, kept_steps)
    _follow_in_tree(index, changes)
    if own is not None and fresh is not None:  # The stored masses know nothing of these.
        index.priorities.refresh(own.changed() if changes[index.steps].unloaded else fresh)
    index.priorities.adopt_masses(header.masses)


def generation_of(commit: Commit, name: str) -> int:
    with blaming(commit):
        generations = commit.header["index"].get("generations", {})
        return bounded("a generation", generations.get(name, 0), 2**62)


def _is_summary(name: str) -> bool:
    return name == "masses" or name.startswith("fences/")


def _reset_tables(index: Index, commit: Commit) -> None:
    """Empty those that the commit holds anew. A snapshot need not repeat what files hold."""
    for table in index.tables():
        generation = generation_of(commit, table.name)
        if generation != table.generation or (commit.is_snapshot and not table.directory.files):
            table.reset(generation)
            if table is index.steps:
                index.layout += 1
                index.priorities.drop_tree()


def _apply_table(table: Table, commit: Commit) -> Applied:
    if (kept := table.kept_by(commit)) is not None:
        table.keep(kept)
    with blaming(commit):
        header = commit.header["index"]
        count, start = header["tables"].get(table.name, 0), header.get("paged", {}).get(table.name)
        start = None if start is None else bounded("a start", start, count)
    return table.apply(commit, count, start)


def _follow_in_tree(index: Index, changes: dict[Table, Applied]) -> None:
    priorities = index.priorities
    priorities.follow_extent()
    for table, change in changes.items():
        for pages in change.unloaded:
            index.note_unloading(table, pages, has_changed=True)
    for table in changes.keys() & {index.steps, priorities.table}:
        priorities.follow(changes[table].changed, changes[table].added)


def _check_changes(index: Index, changes: dict[Table, Applied]) -> None:
    """Kernels trust the index, so nothing in it may point out of bounds, nor in a later page."""
    if index.steps.check is None:
        proxy = weakref.proxy(index)
        index.steps.check = partial(_are_steps, proxy)
        index.episodes.check = partial(_are_episodes, proxy)
        index.streams.check = partial(_are_streams, proxy)
    for table, change in changes.items():
        if table.check and not all(table.check(each) for each in change.records if len(each)):
            if table is index.priorities.table:
                raise ValueError("it holds a priority that is negative or not finite")
            raise ValueError("its index is not consistent")
    for table in (index.steps, index.episodes):
        assert table.fences is not None
        if table.fences.count << table.shift > table.count:
            raise ValueError("it has fences for pages that it lacks")
    if _drops_too_much(index):
        raise ValueError("it drops records that are still needed")


def _drops_too_much(index: Index) -> bool:
    steps, episodes = index.steps, index.episodes
    latest: dict[Table | None, int] = {
        **dict.fromkeys(index.step_tables(), steps.start),
        **dict.fromkeys([steps.fences, index.priorities.masses], steps.start >> steps.shift),
        episodes: episodes.count,
        episodes.fences: episodes.start >> episodes.shift,
    }
    return any(table.start > latest.get(table, 0) for table in index.tables())


def _are_steps(index: Index, steps: Array) -> bool:
    return tables.steps_fit(steps, index.steps.count, index.segments.count << index.segment_shift)


def _are_episodes(index: Index, episodes: Array) -> bool:
    needed = episodes[are_needed(episodes)]
    first = episodes["first"][episodes["live"] > 0]
    return bool(
        np.all((needed["stream"] >= 0) & (needed["stream"] < index.streams.count))
        and np.all((first >= 0) & (first < index.steps.count))
        and np.all((episodes["live"] >= 0) & (episodes["live"] <= index.steps.count))
        and np.all(episodes["ended"] <= r.CUT)
    )


def _are_streams(index: Index, streams: Array) -> bool:
    return bool(np.all((streams["last"] >= -1) & (streams["last"] < max(index.steps.count, 1))))


def check_records(index: Index) -> None:
    """Check the episodes and the streams, without a pass over the steps."""
    streams, episodes = index.streams.all(), index.episodes.all()
    sound = (
        _are_episodes(index, episodes)
        and np.all((streams["last"] >= -1) & (streams["last"] < index.steps.count))
        and np.all(np.diff(episodes["id"], prepend=-1, append=index.counters[r.NEXT_EPISODE]) > 0)
        and np.isin(streams["episode"][streams["ended"] == r.OPEN], episodes["id"]).all()
        and episodes["live"].sum(dtype=np.int64) == len(index)
        and np.count_nonzero(episodes["live"]) == index.counters[r.LIVE_EPISODES]
    )
    if not sound:
        raise ValueError("its index is not consistent")


def check_links(index: Index, tail_slots: int) -> None:
    """Check that every step agrees with its neighbours, its episode, its stream and its segment."""
    check_records(index)
    steps, streams = index.steps, index.streams.all()
    steps.load_range()
    counted = index.episodes.all()["live"].copy(), index.segments.all().copy()
    last = streams["last"][streams["last"] >= 0]
    sound = (
        tables.links_hold(index, *counted, tail_slots)
        and not any(left.any() for left in counted)
        and np.all(last >= steps.start)
        and np.all(steps.column("flags", last) & r.LIVE)
        and np.all(steps.column("after", last) == -1)
        and all(map(_fences_hold, (steps, index.episodes)))
        and index.priorities.masses_hold()
    )
    if not sound:
        raise ValueError("its index is not consistent")


def _fences_hold(table: Table) -> bool:
    assert table.fences is not None
    table.fences.load_range()
    fences = table.fences.span(table.start >> table.shift, table.fences.count)
    return np.array_equal(fences, table.all()["id"][:: 1 << table.shift][: len(fences)])


def _open_tables(index: Index, counts: dict[str, int], schema: Schema | None) -> Table | None:
    """Start the tables that this commit is the first to have, empty: it holds all their records.

    While the writer stores no priorities, a reader's own are set aside, and returned.
    """
    priorities, own = index.priorities, None
    if not priorities.is_stored and "priorities" in counts:
        priorities.is_stored, priorities.table = True, priorities.new_table()
        priorities.drop_tree()
    elif not priorities.is_stored:
        own, priorities.table = priorities.table, None
    if schema:
        for name in (name for name in schema.mutable if name not in index.mutable):
            field, table = schema.fields[name], f"fields/{schema.home(name)}"
            index.mutable[name] = index.new_table(table, table_dtype(field), field.shape)
    return own


def _extend_own_priorities(index: Index, own: Table, kept: Array | None) -> Array:
    """New steps get the highest priority that the reader has seen, as if it had set that."""
    priorities, steps = index.priorities, index.steps
    if kept is not None:
        own.keep(kept)
    fresh = np.arange(max(own.count, steps.start), steps.count if priorities.highest != 1 else 0)
    priorities.table = pad_like(own, steps)
    own.write(fresh, priorities.highest)
    return fresh


def _check_counts(index: Index, header: _Header) -> None:
    if header.masses and index.priorities.masses.count != -(
        -index.steps.count >> index.steps.shift
    ):
        raise ValueError("its masses and its steps disagree")
    end, limit, head, live, episodes = index.counters[: r.EPISODES + 1].tolist()
    ordered = (
        index.steps.start <= head <= end <= limit <= min(2 * end + 2**10 + SLACK, r.MAX_POSITIONS)
    )
    matching = end == index.steps.count and index.counters.min() >= 0
    if not are_priorities(np.array([index.priorities.highest])):
        raise ValueError("its highest priority is negative or not finite")
    if not (ordered and matching and 0 <= live <= end - head and episodes == index.episodes.count):
        raise ValueError("its counts disagree with its tables, or pass their limits")
