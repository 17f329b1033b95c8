"""Streams: their names, and where the steps that arrive on them begin and end episodes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index import records as r
from diskreplay.index.digests import digest_rows
from diskreplay.index.records import CUTS_PREVIOUS, ENDING
from diskreplay.index.undo import undone_on_failure
from diskreplay.kernels import links
from diskreplay.schema.schema import Schema
from diskreplay.schema.steps import Arrival, Name
from diskreplay.store.state import State

# Idle streams are forgotten once there are this many names, and twice as many as were left before.
KEPT_NAMES = 4096

_NO_DIGESTS = np.zeros(0, np.uint64)


class Streams:
    """The index knows a stream by its number, and calls that the *owner* of its steps."""

    def __init__(self, state: State) -> None:
        self._state, self._index = state, state.index
        self._first_ones = np.zeros(0, np.int32)  # The numbers of streams 0, 1, 2 and so on.
        self._free: list[int] = []  # The numbers of forgotten streams, highest first.
        self._most_names = KEPT_NAMES

    @cached_property
    def numbers(self) -> dict[Name, int]:
        """By name. Whoever has a number may read the streams' records, which this loads."""
        self._index.streams.load_range()
        numbers = {name: int(number) for number, name in self._state.stream_names.items()}
        self._free = sorted(set(range(self._index.streams.count)) - set(numbers.values()))[::-1]
        return numbers

    def forget_idle(self, lazily: bool) -> None:
        """Forget the streams that have no live step and no open episode, and await no reset.

        Such a stream would go on exactly as a new one. No call may be holding any stream's number.
        """
        state, streams = self._state, self._index.streams
        if lazily and len(self.numbers) < self._most_names:
            return
        numbers, records = self.numbers, streams.all()
        is_idle = (records["last"] < 0) & (records["ended"] != r.OPEN)
        is_idle &= (records["awaits_reset"] == r.NO) | (not state.skips_resets)
        is_idle &= len(numbers) >= KEPT_NAMES or streams.count >= KEPT_NAMES
        is_idle[self._free] = False
        idle, self._first_ones = np.flatnonzero(is_idle), self._first_ones[:0]
        streams.write(idle, np.array(r.NEW_STREAM, r.STREAM))
        for number in idle.tolist():
            del numbers[state.stream_names.pop(str(number))]
            self._free.append(number)
        if not lazily and (needed := max(numbers.values(), default=-1) + 1) < streams.count:
            with undone_on_failure(streams.parts()):
                streams.replace(np.arange(needed))
        self._free = sorted((free for free in self._free if free < streams.count), reverse=True)
        self._most_names = max(2 * len(numbers), KEPT_NAMES)

    def known(self, names: Sequence[Name]) -> Array:
        """Each stream's number, or -1 for a new one."""
        if isinstance(names, range) and len(names) <= len(self._first_ones):
            return self._first_ones[: len(names)]
        numbers = np.array([self.numbers.get(name, -1) for name in names], np.int32)
        if isinstance(names, range) and numbers.min() >= 0:
            self._first_ones = numbers
        return numbers

    def register(self, name: Name) -> int:
        if name not in self.numbers:
            self.numbers[name] = self._free.pop() if self._free else self._index.add_stream()
            self._state.stream_names[str(self.numbers[name])] = name
        return self.numbers[name]

    def cut(self, owner: int, metadata: Any = None) -> None:
        """End a stream's open episode. Its latest one, open or not, takes any metadata."""
        episode = self._index.streams.data["episode"][owner : owner + 1]
        is_tagged = metadata is not None and self._index.find_episodes(episode)[0] >= 0
        self._index.cut(owner)
        if is_tagged:
            self._state.episode_metadata[str(episode[0])] = metadata

    def ended_metadata(self, owner: int) -> tuple[int, Any]:
        """A stream's latest episode, and its metadata if it has ended."""
        stream = self._index.streams.read(np.array(owner))
        episode = int(stream["episode"])
        return episode, {} if stream["ended"] == r.OPEN else self._state.metadata_of(episode)

    def end_by_hand(self, owner: int, metadata: Any) -> None:
        self.cut(owner, metadata)
        stream = self._index.streams.data[owner]
        if stream["awaits_reset"] and (metadata is None or self._state.require_schema().successors):
            stream["awaits_reset"] = r.IF_ON_FINAL_OBS  # It may have been reset by hand.

    def open_names(self) -> list[Name]:
        """The streams that have an open episode."""
        is_open = self._index.streams.all()["ended"] == r.OPEN
        return [name for name, number in self.numbers.items() if is_open[number]]

    def discard(self, owner: int) -> None:
        """Remove a stream's open episode."""
        index = self._index
        if index.streams.data["ended"][owner] == r.OPEN:
            records = index.find_episodes(index.streams.data["episode"][owner : owner + 1])
            index.remove(index.episode_positions(records[records >= 0]), True, np.array([owner]))

    def find_resets(self, arrival: Arrival, known: Array, offered: Array) -> tuple[Array, Array]:
        """Which rows from next-step environments are only the reset after an episode, and which
        streams are left at such a row. Each moment has a row for each of the `known` streams."""
        self._state.skips_resets = True
        if arrival.size == len(known):
            resets = offered & self._awaiting_reset(arrival, known)
            return resets, resets
        shape = arrival.size // len(known), len(known)
        as_first = self._awaiting_reset(arrival, np.tile(known, shape[0])).reshape(shape)
        resets, (has_begun, is_due, is_left) = np.zeros(shape, bool), np.zeros((3, shape[1]), bool)
        moments = zip(offered.reshape(shape), arrival.is_flagged().reshape(shape), strict=True)
        for time, (rows, ends) in enumerate(moments):
            resets[time] = rows & np.where(has_begun, is_due, as_first[time])
            is_due[rows], is_left[rows] = (ends & ~resets[time])[rows], resets[time][rows]
            has_begun |= rows
        return resets.ravel(), is_left

    def _awaiting_reset(self, arrival: Arrival, owners: Array) -> Array:
        records = self._index.streams.data
        if not len(records):
            return np.zeros(len(owners), bool)
        awaits = np.where(owners >= 0, records["awaits_reset"][owners], r.NO)
        rows = np.flatnonzero(awaits == r.IF_ON_FINAL_OBS)
        if len(rows) and arrival.schema.successors:
            columns = [arrival.columns[name][rows] for name in arrival.schema.successors]
            awaits[rows[digest_rows(columns, len(rows)) == records["digest"][owners[rows]]]] = r.YES
        return awaits == r.YES

    def note_resets(self, owners: Array) -> None:
        self._index.linker().note_resets(owners)


def endings_and_digests(
    schema: Schema, columns: Mapping[str, Array], count: int
) -> tuple[Array, Array, Array]:
    """How some steps end their episodes, and the digests of their `obs` and `next_obs`, if any."""
    events = np.zeros(count, np.uint8)
    for name, ending in ((schema.truncated, r.TRUNCATED), (schema.terminated, r.TERMINATED)):
        if name:
            events[columns[name].astype(bool, copy=False)] = ending
    if not schema.successors:
        return events, _NO_DIGESTS, _NO_DIGESTS
    before = digest_rows([columns[name] for name in schema.successors], count)
    return events, before, digest_rows([columns[name] for name in schema.predecessors], count)


def find_events(
    schema: Schema, columns: Mapping[str, Array], owners: Array, records: Array
) -> Array:
    """Where these steps would begin and end episodes. Moves some copied stream `records` along."""
    events, before, after = endings_and_digests(schema, columns, len(owners))
    links.find_boundaries(records, owners, before, after, events)
    return events


def only_ending(arrival: Arrival) -> int:
    """How the one episode that these steps must be ends."""
    records, owners = np.array([r.NEW_STREAM], r.STREAM), np.zeros(arrival.size, np.int32)
    events = find_events(arrival.schema, arrival.columns, owners, records)
    if (early := np.flatnonzero(events[:-1] & ENDING)).size:
        raise UsageError(
            f"add_episode takes one episode, but step {early[0]} of {arrival.size} ends one; "
            "use extend for several"
        )
    if (breaks := np.flatnonzero(events[1:] & CUTS_PREVIOUS)).size:
        raise UsageError(
            f"add_episode takes one episode, but next_obs of step {breaks[0]} differs from the "
            "obs of the step after it; use extend for several"
        )
    return int(events[-1] & ENDING) or r.CUT
