"""Putting checked steps into the tail, and entering them in the index."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.index import records as r
from diskreplay.index.digests import digest_rows
from diskreplay.index.links import find_boundaries
from diskreplay.schema.field import varies
from diskreplay.schema.schema import Columns, Schema
from diskreplay.storage.array import plan_segment_rows
from diskreplay.storage.ragged import value_size
from diskreplay.storage.tail import Tail, step_bytes
from diskreplay.store.advice import Advice
from diskreplay.store.committer import OPEN_RESERVE, Committer
from diskreplay.store.sealer import Sealer
from diskreplay.store.store import Store

LEAST_TAIL_BYTES = 2**20

_MOST_PENDING = 1024
_NO_DIGESTS = np.zeros(0, np.uint64)


def find_events(
    schema: Schema, columns: Mapping[str, Array], owners: Array, streams: Array
) -> Array:
    """Where these steps begin and end episodes. Moves the records in `streams` along."""
    events = np.zeros(len(owners), np.uint8)
    for name, ending in ((schema.truncated, r.TRUNCATED), (schema.terminated, r.TERMINATED)):
        if name:
            events[columns[name].astype(bool, copy=False)] = ending
    before = after = _NO_DIGESTS
    if schema.successors:
        before = digest_rows([columns[name] for name in schema.successors], len(owners))
        after = digest_rows([columns[name] for name in schema.predecessors], len(owners))
    find_boundaries(streams, owners, before, after, events)
    return events


class Intake:
    """Single steps wait in the tail, *pending*, and enter the index together at the next read.

    Attributes:
        cursor: the next free slot of the tail.
        stop: pending steps may fill slots up to this one.
        id_at_zero: a pending step's id, less its slot.
    """

    def __init__(self, store: Store, sealer: Sealer, committer: Committer) -> None:
        self._store = store
        self._sealer = sealer
        self._committer = committer
        self.advice = Advice()
        self.has_begun = False
        self.cursor = self.stop = self.id_at_zero = 0
        self.owners: list[int] = []
        self.priorities: dict[int, float] = {}  # By slot, for pending steps that have one.
        self._half_end = self._taken = self._ragged_bytes = 0
        self._budget = max(store.cache_bytes // 4, LEAST_TAIL_BYTES)

    def begin(self, schema: Schema) -> None:
        """Before the first step: size the tail, and make it durable that ids are being given."""
        store, state = self._store, self._store.state
        self.seal_all()
        fits = max(self._budget // max(step_bytes(list(schema.fields.values())), 1), 1)
        if not state.catalog.segment_rows:
            stored = step_bytes([schema.fields[name] for name in schema.stored])
            state.use_segment_rows(plan_segment_rows(stored, fits))
        state.schema, state.config = schema, replace(state.config, declared={})
        for name in schema.mutable:
            if name not in state.index.mutable:
                state.index.add_mutable(name, schema.fields[name])
        # An eighth of a segment is left for the rows that end runs.
        state.tail = Tail(schema, min(fits, max(state.catalog.segment_rows * 7 // 8, 1)))
        epoch, count = divmod(state.index.next_id, r.EPOCH)
        added = state.index.counters[r.ADDED] % r.EPOCH
        if state.ids_open or count != added:
            state.index.counters[r.NEXT_ID] = (epoch + 2) * r.EPOCH + added
        state.ids_open = store.changed = True
        store.backend.keep_reserve(OPEN_RESERVE)
        self._committer.commit()
        self._half_end, self.has_begun = state.tail.half, True

    def append(
        self, columns: Columns, owners: Array, priorities: Array | None, unmanaged: bool = False
    ) -> Array:
        """Store steps and return their ids. Waits when sealing has fallen behind."""
        self.drain()
        tail, ids, done = self._tail, [], 0
        sizes = self._running_sizes(columns)
        while done < len(owners):
            if self.cursor == self._half_end or self._ragged_bytes >= self._budget:
                self._rotate()
            count = min(len(owners) - done, self._half_end - self.cursor)
            if sizes is not None:
                limit = sizes[done] + self._budget - self._ragged_bytes
                count = min(count, int(np.searchsorted(sizes, limit)) - done)
                self._ragged_bytes += int(sizes[done + count] - sizes[done])
            part = slice(done, done + count)
            for name, column in tail.columns.items():
                column[self.cursor : self.cursor + count] = columns[name][part]
            self.cursor += count
            given = None if priorities is None else priorities[part]
            ids.append(self._enter(owners[part], given, unmanaged))
            done += count
        return ids[0] if len(ids) == 1 else np.concatenate(ids)

    def seal_all(self) -> None:
        if self._store.state.schema is not None:
            self._sealer.seal_all()

    def drain(self) -> None:
        if self.owners:
            with self._store.shield:
                self._enter_pending()

    def _enter_pending(self) -> None:
        owners, priorities = np.array(self.owners, np.int32), None
        if self.priorities:
            priorities = np.full(len(owners), np.nan)
            first = self.cursor - len(owners)
            priorities[[slot - first for slot in self.priorities]] = list(self.priorities.values())
        self.owners, self.priorities = [], {}
        self._enter(owners, priorities, False)

    @property
    def _tail(self) -> Tail:
        assert self._store.state.tail is not None
        return self._store.state.tail

    def _enter(self, owners: Array, priorities: Array | None, unmanaged: bool) -> Array:
        """Enter the newest slots of the tail in the index."""
        state, first = self._store.state, self.cursor - len(owners)
        columns = {name: column[first : self.cursor] for name, column in self._tail.columns.items()}
        events = find_events(self._store.schema, columns, owners, state.index.streams.data)
        ids = state.index.place(state.keeping, owners, events, first, priorities, columns)
        self.advice.watch(events, unmanaged)
        self._store.changed = True
        self._taken += len(owners)
        self.id_at_zero = state.index.next_id - self.cursor
        # Few steps wait at first, so that advice comes early.
        self.stop = min(self.cursor + min(self._taken // 4 + 4, _MOST_PENDING), self._half_end)
        return ids

    def _rotate(self) -> None:
        """Start sealing the full half of the tail, and go on in the other."""
        state, half = self._store.state, self._tail.half
        self.stop = 0
        self._sealer.finish()
        if state.index.next_id - self._committer.durable_next_id > r.EPOCH // 2:
            self._committer.commit()
        self._committer.discard_uncommitted()
        state.drop_dead_episodes()
        self._sealer.start()
        self.cursor = self._half_end % (2 * half)
        self._half_end, self._ragged_bytes = self.cursor + half, 0
        for column in self._tail.columns.values():
            if column.dtype == object:
                column[self.cursor : self._half_end] = None

    def _running_sizes(self, columns: Mapping[str, Any]) -> Array | None:
        """The bytes of ragged and text values before each step, and after the last."""
        names = [name for name, field in self._store.schema.fields.items() if varies(field)]
        if not names:
            return None
        sizes = np.sum([list(map(value_size, columns[name])) for name in names], axis=0)
        return np.concatenate([[0], np.cumsum(sizes)])
