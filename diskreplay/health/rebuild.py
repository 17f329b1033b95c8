"""The state at a commit that cannot be loaded, put together from all that remains."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.health import plain_zarr
from diskreplay.health.inventory import (
    SIGHTING,
    UNKNOWN,
    Evidence,
    Inventory,
    look_up,
    salvaged_ledger,
)
from diskreplay.health.remains import UNREADABLE, last_of_each
from diskreplay.health.reports import Lost
from diskreplay.index import records as r
from diskreplay.index.index import SLACK, Index
from diskreplay.index.records import EPOCH
from diskreplay.index.table import Table
from diskreplay.kernels.rng import integers
from diskreplay.sampling.state import DrawState
from diskreplay.schema.schema import Schema
from diskreplay.storage import labels
from diskreplay.storage.catalog import bounded
from diskreplay.storage.log import MAX_CHAIN
from diskreplay.storage.tail import TAIL, Tail
from diskreplay.store import manifest
from diskreplay.store.config import Config
from diskreplay.store.state import State

_NOWHERE = 2 * TAIL
_MOST_STREAMS = 2**24
_LONGEST_HOLE = 2**24


class Rebuilt(NamedTuple):
    """`state` keeps the steps that only commits held in a tail that may be too long to commit."""

    state: State
    lost: Lost
    notes: list[str]


def rebuild(
    inventory: Inventory, last: int, is_closed: bool = False, entry: dict[str, Any] | None = None
) -> Rebuilt:
    """The state at commit `last`. For a checkpoint, `entry` says which segments it can have."""
    try:
        return _Rebuilder(inventory, last, entry, trusts_commits=True).run(is_closed)
    except UNREADABLE:  # Some commit passes its checksums and makes no sense.
        return _Rebuilder(inventory, last, entry, trusts_commits=False).run(is_closed)


class _Rebuilder:
    def __init__(
        self, inventory: Inventory, last: int, entry: dict[str, Any] | None, trusts_commits: bool
    ) -> None:
        self._inventory, self._last, self._entry = inventory, last, entry
        first = entry["base"] if entry else last - MAX_CHAIN
        readable = [n for n in inventory.commits if first <= n <= last and trusts_commits]
        self._header = inventory.commits[readable[-1]].header if readable else {}
        self._is_current = self._header.get("number") == last
        self._state = self._empty_state()
        others = self._state.index.step_tables()[1:]
        self._evidence = Evidence({table.name: table for table in others})
        numbers = range(max(self._header.get("base", last), last - MAX_CHAIN), last + 1)
        self._chain = [inventory.commits[n] if n in readable else None for n in numbers]
        if self._header and self._header["index"].get("paged"):
            self._evidence.add_paged(self._chain, inventory.shelf)
        else:
            for commit in self._chain:
                self._evidence.add(commit)
        self._notes: list[str] = []

    def run(self, is_closed: bool) -> Rebuilt:
        state, index = self._state, self._state.index
        closed = plain_zarr.read_live_steps(self._inventory.backend, state) if is_closed else None
        labelled, labelled_episodes = self._labelled()
        known = self._merge(labelled)
        is_live = known["flags"] & r.LIVE != 0
        live = known[is_live if closed is None else np.isin(known["id"], closed["/id"])]
        live["flags"] |= r.LIVE
        self._locate(live, labelled)
        self._link(live, np.concatenate([labelled_episodes, *self._evidence.episodes]))
        self._fill_values(closed)
        self._take_back_uses()
        self._raise_ids(known["id"])
        if state.keeping.rule == r.FIFO:  # What the lost commits evicted is no loss.
            index.fit(state.keeping)
        unsighted = self._unsighted(known["id"], closed)
        steps = index.describe(index.live_positions())
        index.remove(steps.positions[index.steps.column("row", steps.positions) == _NOWHERE], True)
        index.fit(state.keeping)
        is_lost = index.find(steps.ids) < 0
        self._explain(closed is not None, len(steps.ids) + len(unsighted))
        episodes = np.append(steps.episodes[is_lost], np.full(len(unsighted), -1))
        return Rebuilt(state, (np.append(steps.ids[is_lost], unsighted), episodes), self._notes)

    def _take_back_uses(self) -> None:
        """As a reopening would. A spent step gets a use back even if its entry has been lost."""
        state, uses = self._state, self._state.index.uses
        state.recent_uses.take_back()
        if state.config.awaits_checkpoints and (most := state.config.max_uses):
            uses.write(np.flatnonzero(uses.all() >= most), most - 1)

    def _empty_state(self) -> State:
        inventory, header = self._inventory, self._header
        config = (header or inventory.about).get("config")
        config = Config.from_json(config) if config else Config()
        state = State(inventory.backend.scratch, config, shelf=inventory.shelf)
        state.config, state.catalog = state.config.with_defaults(), inventory.catalog
        state.uid, state.number = inventory.about.get("store", state.uid), self._last
        state.use_segment_rows(inventory.catalog.segment_rows)
        if schema := self._schema():
            state.adopt_schema(schema)
            state.config = replace(state.config, declared={})
        if header:
            index, state.format = header["index"], max(header["format"], state.format)
            state.draws = DrawState.from_json(header["draws"])
            counts = [bounded(name, index["counters"][name], 2**62) for name in r.COUNTERS]
            state.index.counters[:], state.index.generator[0] = counts, index["generator"]
            state.index.priorities.highest = float(np.clip(index["highest_priority"], 0, 1e308))
            if "priorities" in index["tables"]:
                state.index.priorities.require_table()
        return state

    def _schema(self) -> Schema | None:
        """A checkpoint may be older than an edit of the fields. It gets the first schema that its
        segments hold: its own, the newest, or a label's."""
        inventory = self._inventory
        spans, segments = self._entry["segments"] if self._entry else [], inventory.catalog.segments
        pinned = [segments[n] for n in segments if any(a <= n < b for a, b in spans)]
        labelled = [
            inventory.labels[s.number].about for s in pinned if s.number in inventory.labels
        ]
        for about in [self._header, inventory.about, *labelled] if self._entry else ():
            with suppress(*UNREADABLE):
                schema = manifest.checked_schema(about["schema"], None)
                if all(manifest.holds_fields(segment, schema) for segment in pinned):
                    return schema
        return inventory.schema

    def _labelled(self) -> tuple[Array, Array]:
        """What the labels say of steps and of episodes, oldest segment first."""
        sightings, episodes = [np.zeros(0, SIGHTING)], [np.zeros(0, r.EPISODE)]
        segments, schema = self._state.catalog.segments, self._state.schema
        for number, (lines, _) in self._inventory.labels.items():
            if number in segments and manifest.holds_fields(segments[number], schema):
                steps = np.zeros(lines.shape[1], SIGHTING)
                steps["id"], steps["episode"] = lines[labels.ID], lines[labels.EPISODE]
                steps["previous"], steps["flags"] = lines[labels.PREVIOUS], lines[labels.FLAGS]
                steps["row"] = lines[labels.ROW] + (number << self._state.index.segment_shift)
                chosen = lines[:, last_of_each(lines[labels.EPISODE])]
                records = np.zeros(chosen.shape[1], r.EPISODE)
                records["id"], records["key"] = chosen[labels.EPISODE], -1
                records["stream"], records["ended"] = chosen[labels.STREAM], chosen[labels.ENDED]
                sightings.append(steps)
                episodes.append(records)
        return np.concatenate(sightings), np.concatenate(episodes)

    def _merge(self, labelled: Array) -> Array:
        """The last word on each step. A label shows only that a step was live once."""
        guesses, ids = labelled.copy(), labelled["id"]
        is_possible = ids >= max(self._evidence.complete_below, self._evidence.dead_below)
        if self._is_current:
            is_possible &= ids < self._state.index.next_id
        if self._entry:
            numbers = labelled["row"] >> self._state.index.segment_shift
            spans = self._entry["segments"]
            is_possible &= np.any([(a <= numbers) & (numbers < b) for a, b in spans], axis=0)
        guesses["flags"][~is_possible] &= ~np.uint8(r.LIVE)
        sightings = np.concatenate([guesses, *self._evidence.sightings])
        told = sightings[sightings["flags"] != 0]
        known = sightings[last_of_each(sightings["id"])]
        # A step that was squeezed out has no record, so take its details from an earlier one.
        is_live = known["flags"] & r.LIVE
        found, at = look_up(told["id"], known["id"])
        known[found] = told[at]
        known["flags"] = known["flags"] & ~np.uint8(r.LIVE) | is_live
        previous = np.full(len(known), UNKNOWN)
        np.maximum.at(previous, known["id"].searchsorted(sightings["id"]), sightings["previous"])
        known["previous"] = previous
        return known

    def _locate(self, live: Array, labelled: Array) -> None:
        """Point each step at its newest copy: in a segment, in the tail, or nowhere."""
        state = self._state
        unlabelled = list(state.catalog.segments.keys() - self._inventory.labels.keys())
        is_listed = np.isin(live["row"] >> state.index.segment_shift, unlabelled)
        live["row"][~is_listed] = _NOWHERE
        found, at = look_up(labelled["id"], live["id"])
        live["row"][found] = labelled["row"][at]
        if state.schema is None:
            return
        wanted = np.flatnonzero(live["row"] == _NOWHERE)
        held = np.concatenate([wanted[:0], *(ids for _, ids in self._evidence.tails)])
        wanted = wanted[np.isin(live["id"][wanted], held)]
        state.tail = Tail(state.schema, (len(wanted) + 1) // 2)
        for commit, ids in self._evidence.tails:
            found, at = look_up(ids, live["id"][wanted])
            with suppress(*UNREADABLE):
                if found.any():
                    half = manifest.checked_tail(commit, state.schema, state.catalog.segment_rows)
                    source = Tail(state.schema, half)
                    source.apply(commit)
                    slots = commit.blob("tail/slots").view(np.int64).reshape(len(ids))[at]
                    for name, column in state.tail.columns.items():
                        column[: len(wanted)][found] = source.columns[name][slots]
                    live["row"][wanted[found]] = TAIL + np.flatnonzero(found)

    def _link(self, live: Array, episodes: Array) -> None:
        state, shelf = self._state, self._inventory.shelf
        ledgers = {name: salvaged_ledger(name, shelf, self._chain) for name in state.ledgers()}
        names: dict[str, Any] = {}
        for label in self._inventory.labels.values():
            names |= label.about["streams"]
        names |= ledgers["streams"]
        streams = max([-1, *map(int, names), int(episodes["stream"].max(initial=-1))]) + 1
        streams = _fill_index(
            state.index, live, episodes, bounded("streams", streams, _MOST_STREAMS)
        )
        taken = set()
        for number in map(str, range(streams)):
            name = names.get(number)
            while name is None or name in taken:
                name = f"unknown-{number}" if name is None else f"{name}-{number}"
            state.stream_names[number] = name
            taken.add(name)
        state.connectors.update(ledgers["connectors"])
        state.metadata.update(ledgers["metadata"])
        state.clients.update(ledgers["clients"])
        state.receipts.update(ledgers["receipts"])
        state.vocabulary.salvage(ledgers["texts"])
        for key, entry in ledgers["unacknowledged"].items():
            with suppress(*UNREADABLE):
                manifest.check_uses(key, entry)
                state.recent_uses.ledger[key] = entry
        kept = set(map(str, state.index.episodes.all()["id"].tolist()))
        state.episode_metadata.update({k: v for k, v in ledgers["episodes"].items() if k in kept})

    def _fill_values(self, closed: dict[str, Array] | None) -> None:
        index = self._state.index
        ids = index.steps.data["id"][: index.steps.count]
        for table in index.step_tables()[1:]:
            name = next((name for name, each in index.mutable.items() if each is table), "")
            told = self._evidence.values[table.name]
            if closed and name in closed:
                told = [(closed["/id"], closed[name])]
            told = [(ids[:0], table.data[:0]), *told]
            found, at = look_up(np.concatenate([each[0] for each in told]), ids)
            values, is_priority = table.data[: table.count], table is index.priorities.table
            values[found] = np.concatenate([each[1] for each in told])[at]
            if self._state.schema and name in self._state.schema.coded:
                found &= self._state.vocabulary.knows(values)
                values[~found] = 0
            if is_priority:
                values[~found] = index.priorities.highest
            if table is not index.uses and table.record_bytes and not found.all():
                what = "priorities" if is_priority else f"values of field {name!r}"
                now = "the highest" if is_priority else "zero"
                self._notes.append(f"The {what} of {(~found).sum():,} steps are lost, now {now}.")

    def _raise_ids(self, known: Array) -> None:
        """Each lost commit may have begun a new epoch, and given out ids in it."""
        index = self._state.index
        self._next_id = index.next_id if self._is_current else int(known.max(initial=-1)) + 1
        lost = min(self._last - self._header.get("number", -1024), 2**20)
        highest = max(index.next_id, int(known.max(initial=-1)) + 1)
        index.counters[r.NEXT_ID] = (highest // EPOCH + 2 * lost + 2) * EPOCH

    def _unsighted(self, known: Array, closed: dict[str, Array] | None) -> Array:
        """The ids of steps that only lost commits knew of, as far as they can be told."""
        if closed is not None:
            return np.setdiff1d(closed["/id"], known)
        state, floor = self._state, self._evidence.complete_below
        if not floor and not self._evidence.tails and not len(known):
            return known[:0]
        if not floor:  # With no snapshot, a hole among sealed steps is most likely an eviction.
            floor = self._header.get("unsealed_from", self._next_id)
        edges = np.concatenate([[floor - 1], known[known >= floor], [self._next_id]])
        stops = edges[1:][np.diff(edges) > 1]
        starts = np.maximum(edges[:-1][np.diff(edges) > 1] + 1, stops // EPOCH * EPOCH)
        holes = [
            np.arange(a, b) for a, b in zip(starts, stops, strict=True) if b - a < _LONGEST_HOLE
        ]
        unsighted = np.concatenate([known[:0], *holes])
        if state.keeping.rule != r.FIFO:
            return unsighted
        live = state.index.describe(state.index.live_positions()).ids
        return np.intersect1d(unsighted, np.union1d(live, unsighted)[-state.keeping.capacity :])

    def _explain(self, is_exact: bool, accounted_for: int) -> None:
        recorded = self._header["index"]["counters"]["live"] if self._is_current else 0
        if recorded > accounted_for:
            self._notes.append(
                f"At least {recorded - accounted_for:,} more steps are lost, ids unknown."
            )
        if not (is_exact or self._evidence.is_complete):
            self._notes.append(
                "Steps that the damaged commits removed may be back, and in a full store may have "
                "pushed others out."
            )
        if not (is_exact or self._is_current):
            self._notes.append(
                f"Any steps with ids from {self._next_id} on were only in the newest commits, "
                "and are lost."
            )
        self._notes.append(
            "Changes that the damaged commits made to priorities, mutable fields, episode metadata "
            "and connectors may be lost. Open episodes are cut, and later draws differ."
        )


def _fill_index(index: Index, sightings: Array, episodes: Array, streams: int) -> int:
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
