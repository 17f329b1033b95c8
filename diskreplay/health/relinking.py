"""Making an index out of steps that are known one by one."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.health.evidence import UNKNOWN, look_up
from diskreplay.index import records as r
from diskreplay.index.index import SLACK, Index
from diskreplay.index.table import Table
from diskreplay.native.rng import integers
from diskreplay.storage.tail import TAIL


def fill_index(index: Index, sightings: Array, episodes: Array, streams: int) -> int:
    """Enter live steps, in order of id, in an empty index. Every open episode is cut.

    Two steps are joined only where they are known to be neighbours, so no window can pass over a
    lost one. Returns the number of streams: an episode of no known stream gets its own.
    """
    owners, streams = _owners(sightings["episode"], episodes, streams)
    order = owners.argsort(kind="stable")
    line, owners = sightings[order], owners[order]
    starts_stream = np.diff(owners, prepend=-1) != 0
    flags, begins = _flags(line, order, starts_stream)
    records = _episode_records(index, line, flags, np.flatnonzero(begins), episodes)
    records["first"], records["stream"] = order[begins], owners[begins]
    steps = np.zeros(len(line), r.STEP)
    steps["id"], steps["row"] = sightings["id"], sightings["row"]
    steps["flags"][order] = flags
    steps["episode"][order] = records["id"].repeat(records["live"])
    steps["before"][order] = np.where(starts_stream, -1, np.roll(order, 1))
    ends_stream = np.roll(starts_stream, -1)
    steps["after"][order] = np.where(ends_stream, -1, np.roll(order, -1))
    tips = np.array([r.NEW_STREAM] * streams, r.STREAM)
    tips["last"][owners[ends_stream]] = order[ends_stream]
    tips["episode"][owners[ends_stream]] = steps["episode"][order[ends_stream]]
    tips["gap"][owners[ends_stream]] = flags[ends_stream] & r.GAP_AFTER != 0
    _install(index, steps, records[records["id"].argsort()], tips)
    return streams


def _owners(wanted: Array, episodes: Array, streams: int) -> tuple[Array, int]:
    found, at = look_up(episodes["id"], wanted)
    owners = np.zeros(len(wanted), np.int64)
    owners[found] = episodes["stream"][at]
    strays, numbers = np.unique(wanted[~found], return_inverse=True)
    streams = max(streams, int(owners[found].max(initial=-1)) + 1)
    owners[~found] = streams + numbers
    return owners, streams + len(strays)


def _flags(line: Array, positions: Array, starts_stream: Array) -> tuple[Array, Array]:
    """The flags of steps in order of stream, and which of them begin an episode's record."""
    flags, before = line["flags"].copy(), np.roll(line, 1)
    # With no id missing between two steps of a stream, no step of it can be.
    is_dense = line["id"] - before["id"] == positions - np.roll(positions, 1)
    no_gap = (flags & r.GAP_BEFORE == 0) & (before["flags"] & r.GAP_AFTER == 0)
    follows = (line["previous"] == before["id"]) | (line["previous"] == UNKNOWN) & is_dense & no_gap
    follows &= ~starts_stream
    is_first, ends_stream = flags & r.FIRST != 0, np.roll(starts_stream, -1)
    begins = starts_stream | is_first | (line["episode"] != before["episode"])
    begins |= before["flags"] & r.LAST != 0
    gap_after = np.where(ends_stream, flags & r.GAP_AFTER != 0, ~np.roll(follows, -1))
    flags &= r.LIVE | r.FIRST | r.LAST | r.TERMINAL
    flags[~follows & ~(starts_stream & is_first)] |= r.GAP_BEFORE
    flags[gap_after] |= r.GAP_AFTER
    flags[np.roll(begins, -1) & ~gap_after] |= r.LAST
    flags[begins & follows] |= r.FIRST
    return flags, begins


def _episode_records(index: Index, line: Array, flags: Array, starts: Array, known: Array) -> Array:
    records = np.zeros(len(starts), r.EPISODE)
    records["id"], records["live"] = line["episode"][starts], np.diff(starts, append=len(line))
    last = flags[starts + records["live"] - 1]
    has_gap = (flags & (r.GAP_BEFORE | r.FIRST)) == r.GAP_BEFORE
    gaps = np.add.reduceat(has_gap, starts, dtype=np.int64) if len(starts) else 0
    records["length"] = records["live"] + gaps + (last & r.LAST == 0)
    ceiling = int(np.clip(index.counters[r.THRESHOLD], 1, 2**53))
    records["ended"], records["key"] = r.CUT, integers(index.generator, 0, ceiling, len(starts))
    for name, told in (("ended", known["ended"] != r.OPEN), ("key", known["key"] >= 0)):
        found, at = look_up(known["id"][told], records["id"])
        records[name][found] = known[name][told][at]
    records["ended"][(last & r.LAST != 0) & (records["ended"] == r.TERMINATED)] = r.CUT
    records["ended"][last & r.TERMINAL != 0] = r.TERMINATED
    _tell_apart(index, records)
    return records


def _tell_apart(index: Index, records: Array) -> None:
    """Episodes from either side of a rewind may share an id."""
    unused = max(int(index.counters[r.NEXT_EPISODE]), int(records["id"].max(initial=-1)) + 1)
    repeats = np.ones(len(records), bool)
    repeats[np.unique(records["id"], return_index=True)[1]] = False
    records["id"][repeats] = unused + np.arange(repeats.sum())
    index.counters[r.NEXT_EPISODE] = unused + repeats.sum()


def _install(index: Index, steps: Array, episodes: Array, streams: Array) -> None:
    count, sealed = len(steps), steps["row"][steps["row"] < TAIL] >> index.segment_shift
    for table in index.step_tables():
        _fill(table, np.zeros((count, *table.data.shape[1:]), table.data.dtype))
    _fill(index.steps, steps)
    _fill(index.episodes, episodes)
    _fill(index.streams, streams)
    _fill(index.segments, np.bincount(sealed))
    index.counters[[r.HEAD, r.END, r.LIVE_STEPS]] = 0, count, count
    index.counters[r.LIMIT] = min(count + max(count // 2, SLACK), r.MAX_POSITIONS)
    index.counters[[r.EPISODES, r.LIVE_EPISODES]] = len(episodes)
    for counter in (r.ADDED, r.OFFERED):
        index.counters[counter] = max(index.counters[counter], count)


def _fill(table: Table, records: Array) -> None:
    table.reserve(len(records))
    table.data[: len(records)], table.count = records, len(records)
