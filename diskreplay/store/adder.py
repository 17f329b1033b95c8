"""The calls that add steps. Each checks all that it is given before it changes anything."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index import records as r
from diskreplay.index.digests import digest_rows
from diskreplay.index.table import CHANGED
from diskreplay.schema.schema import common_length
from diskreplay.store import arrivals, observers
from diskreplay.store.arrivals import Arrival, Given
from diskreplay.store.faults import Faults
from diskreplay.store.intake import Intake
from diskreplay.store.short_path import QuickCopier
from diskreplay.store.store import Store
from diskreplay.store.streams import Name, Streams, checked_names

_NO_IDS = np.zeros(0, np.int64)


class Adder:
    """The caller holds the store's lock."""

    def __init__(self, store: Store, intake: Intake, faults: Faults) -> None:
        self._store = store
        self._intake = intake
        self._faults = faults
        self._streams = Streams(store.state)
        self._copier: QuickCopier | None = None

    def leave_short_path(self) -> None:
        """Called when the schema, the connectors or the store's being open changes."""
        self._copier = None

    def add(self, step: Mapping[str, Any], stream: Any, priority: Any) -> int:
        intake, slot = self._intake, self._intake.cursor
        owner = self._streams.numbers.get(stream) if type(stream) in (int, str) else None
        if (
            self._copier is not None
            and slot < intake.stop
            and owner is not None
            and (priority is None or (isinstance(priority, float) and 0 <= priority < math.inf))
            and self._faults.latest is None
            and self._copier.copy(step, slot)
        ):
            if priority is not None:
                intake.priorities[slot] = priority
            intake.cursor, self._store.changed = slot + 1, True
            intake.owners.append(owner)  # Last: a signal handler can run only after a call.
            return intake.id_at_zero + slot
        with self._store.shield:
            step_id = int(self.extend(Given.one(step), stream, priority)[0])
            self._open_short_path()
        return step_id

    def extend(self, given: Given, stream: Any, priority: Any) -> Array:
        self._enter()
        name, count = checks.label("a stream", stream), common_length(given.columns)
        priorities = arrivals.checked_priorities(priority, count)
        if count == 0:
            return _NO_IDS.copy()
        arrival = self._connect(self._check(given))
        if self._store.chain.observers:
            self._show_endings(arrival, self._streams.known([name]).repeat(count))
        self._begin(arrival)
        owners = np.full(count, self._streams.register(name), np.int32)
        return self._intake.append(arrival.columns, owners, priorities)

    def add_batch(
        self, given: Given, streams: Any, mask: Any, priority: Any, autoreset: Any, final_obs: Any
    ) -> Array:
        self._enter()
        count = common_length(given.columns)
        names, mode = checked_names(streams, count), _checked_autoreset(autoreset)
        priorities = arrivals.checked_priorities(priority, count)
        offered = np.ones(count, bool) if mask is None else arrivals.checked_mask(mask, count)
        if count == 0:
            return _NO_IDS.copy()
        arrival, owners = self._check(given), self._streams.known(names)
        resetting = self._awaiting_reset(arrival, owners) & offered if mode == "next_step" else None
        rows = np.flatnonzero(offered if resetting is None else offered & ~resetting)
        if final_obs is not None:
            arrival = arrivals.with_final_obs(arrival, final_obs, rows)
        elif mode == "same_step" and arrival.schema.successors and arrival.is_flagged()[rows].any():
            raise UsageError("autoreset='same_step' needs final_obs when an episode ends")
        ids = np.full(count, -1, np.int64)
        if len(rows):
            arrival = self._connect(arrival if len(rows) == count else arrival.take(rows))
            given_priorities = None if priorities is None else priorities[rows]
            unmanaged = mode is None and final_obs is None
            ids[rows] = self._add_rows(arrival, names, owners, rows, given_priorities, unmanaged)
        if resetting is not None and resetting.any():
            table = self._store.state.index.streams
            table.data["awaits_reset"][owners[resetting]] = 0
            table.dirty[owners[resetting]] = CHANGED
            self._store.changed = True
        return ids

    def add_episode(self, given: Given, stream: Any, metadata: Any) -> int:
        self._enter()
        store, state = self._store, self._store.state
        name, metadata = checks.label("a stream", stream), checks.json_value("metadata", metadata)
        count, (rule, capacity) = common_length(given.columns), state.keeping
        if count == 0:
            raise UsageError("an episode needs at least one step")
        if rule == r.EPISODE_RESERVOIR and count > capacity:
            raise UsageError(
                f"an episode of {count} steps cannot be kept within capacity {capacity}"
            )
        arrival = self._connect(self._check(given))
        arrivals.require_one_episode(arrival)
        episode_id = int(state.index.counters[r.NEXT_EPISODE])
        if store.chain.observers:
            observers.show_open_episode(store, self._streams.numbers.get(name, -1))
            ending = arrivals.ending_of(arrival)
            observers.show_episode(store, arrival, range(count), episode_id, ending, metadata)
        self._begin(arrival)
        owner = self._streams.register(name)
        state.index.cut(owner)
        ids = self._intake.append(arrival.columns, np.full(count, owner, np.int32), None)
        self._cut(owner, metadata)
        return episode_id if (state.index.find(ids) >= 0).any() else -1

    def end_episode(self, stream: Any, metadata: Any) -> None:
        self._enter()
        name, metadata = checks.label("a stream", stream), checks.json_value("metadata", metadata)
        if name in self._streams.numbers:
            observers.show_open_episode(self._store, self._streams.numbers[name], metadata)
            self._cut(self._streams.numbers[name], metadata)
            stream = self._store.state.index.streams.data[self._streams.numbers[name]]
            if stream["awaits_reset"] and (metadata is None or self._store.schema.successors):
                stream["awaits_reset"] = r.IF_ON_FINAL_OBS  # It may have been reset by hand.
        elif metadata is not None:
            raise UsageError(f"stream {name!r} has no episode to take the metadata")

    def _add_rows(
        self,
        arrival: Arrival,
        names: Sequence[Name],
        owners: Array,
        rows: Array,
        priorities: Array | None,
        unmanaged: bool,
    ) -> Array:
        owners = owners[rows]
        if self._store.chain.observers:
            self._show_endings(arrival, np.where(owners < 0, -1 - rows, owners))
        self._begin(arrival)
        for new in np.flatnonzero(owners < 0).tolist():
            owners[new] = self._streams.register(names[rows[new]])
        return self._intake.append(arrival.columns, owners, priorities, unmanaged)

    def _enter(self) -> None:
        self._store.settle()
        if self._store.chain.is_running:
            raise UsageError("a connector cannot add to the buffer in the middle of another add")
        self._faults.raise_latest()

    def _check(self, given: Given) -> Arrival:
        return arrivals.check(self._store.state, given, bool(self._store.chain.on_add))

    def _connect(self, arrival: Arrival) -> Arrival:
        links = self._store.chain.on_add
        if not links:
            return arrival
        with self._store.chain.running():
            return arrivals.connect(self._store.state, links, arrival)

    def _show_endings(self, arrival: Arrival, owners: Array) -> None:
        self._begin(arrival, only_if_resumed=True)
        observers.show_endings(self._store, arrival, owners)

    def _begin(self, arrival: Arrival, only_if_resumed: bool = False) -> None:
        """After a crash, beginning changes the next id, which observers are told."""
        if not self._intake.has_begun and (self._store.state.schema or not only_if_resumed):
            self._intake.begin(arrival.schema)

    def _awaiting_reset(self, arrival: Arrival, owners: Array) -> Array:
        streams = self._store.state.index.streams.data
        if not len(streams):
            return np.zeros(len(owners), bool)
        awaits = np.where(owners >= 0, streams["awaits_reset"][owners], r.NO)
        rows = np.flatnonzero(awaits == r.IF_ON_FINAL_OBS)
        if len(rows) and arrival.schema.successors:
            columns = [arrival.columns[name][rows] for name in arrival.schema.successors]
            awaits[rows[digest_rows(columns, len(rows)) == streams["digest"][owners[rows]]]] = r.YES
        return awaits == r.YES

    def _cut(self, owner: int, metadata: Any) -> None:
        state = self._store.state
        state.index.cut(owner)
        episode = state.index.streams.data["episode"][owner : owner + 1]
        if metadata is not None and state.index.find_episodes(episode)[0] >= 0:
            state.episode_metadata[str(episode[0])] = metadata
        self._store.changed = True

    def _open_short_path(self) -> None:
        """Only under FIFO is a step's id known before the index has seen it."""
        state, chain = self._store.state, self._store.chain
        is_simple = state.keeping.rule == r.FIFO and not (chain.on_add or chain.observers)
        if (
            self._copier is None
            and is_simple
            and state.tail
            and QuickCopier.suits(self._store.schema)
        ):
            self._copier = QuickCopier(self._store.schema, state.tail.columns)


def _checked_autoreset(autoreset: Any) -> str | None:
    """One of our names, from that or from a member of Gymnasium's `AutoresetMode`."""
    mode = autoreset.name.lower() if hasattr(autoreset, "name") else autoreset
    return checks.one_of("autoreset", mode, ("next_step", "same_step", "disabled", None))
