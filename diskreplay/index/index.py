"""The index: its tables, and the changes that keep them consistent."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index import links, lookup
from diskreplay.index import records as r
from diskreplay.index.priorities import Priorities
from diskreplay.index.table import CHANGED, Table
from diskreplay.native.maps import scratch_array
from diskreplay.native.rng import new_generator
from diskreplay.schema.field import Field

# Dead records are let be until there are this many, however few are live.
SLACK = 1024

_NOTED_REMOVALS = 2**16


class Keeping(NamedTuple):
    """An eviction rule from `records`, and the capacity that it keeps to."""

    rule: int
    capacity: int


class Steps(NamedTuple):
    """The index's entries for some positions, each array shaped like them."""

    positions: Array
    ids: Array
    episodes: Array
    refs: Array
    flags: Array


class Index:
    """Removal marks a record dead. Dead records are squeezed out at moments that depend only on
    the calls made, so positions, and the draws made by position, repeat after a reopening.

    Attributes:
        version: rises when steps come or go.
        layout: rises when positions change.
        segment_shift: log2 of the rows in a segment.
    """

    def __init__(self, scratch: str | None, seed: int = 0) -> None:
        self.scratch = scratch
        self.steps = Table("steps", r.STEP, scratch)
        self.uses = Table("uses", np.uint32, scratch)
        self.episodes = Table("episodes", r.EPISODE, scratch)
        self.streams = Table("streams", r.STREAM, scratch)
        self.segments = Table("segments", np.int32, scratch)  # Live steps, by segment number.
        self.priorities = Priorities(self.steps, scratch)
        self.mutable: dict[str, Table] = {}
        self.counters = np.zeros(len(r.COUNTERS), np.int64)
        self.counters[[r.LIMIT, r.THRESHOLD]] = SLACK, r.NO_THRESHOLD
        self.generator = new_generator(seed)
        self.version = self.layout = self.segment_shift = 0
        self._removed = np.zeros(_NOTED_REMOVALS, np.int64)
        self._key_bounds = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return int(self.counters[r.LIVE_STEPS])

    @property
    def head(self) -> int:
        return int(self.counters[r.HEAD])

    @property
    def next_id(self) -> int:
        return int(self.counters[r.NEXT_ID])

    def step_tables(self) -> list[Table]:
        """The tables with a record for each step."""
        optional = [self.priorities.table] if self.priorities.table else []
        return [self.steps, self.uses, *optional, *self.mutable.values()]

    def tables(self) -> list[Table]:
        return [*self.step_tables(), self.episodes, self.streams, self.segments]

    def find(self, ids: Array) -> Array:
        """Each id's position, or -1 if it is gone."""
        positions = np.empty(ids.shape, np.int64)
        lookup.find_steps(self.steps.data, self.steps.count, ids.flatten(), positions.ravel())
        return positions

    def position_from(self, step_id: int) -> int:
        return lookup.first_at_least(self.steps.data, self.steps.count, step_id)

    def live_positions(self, lo: int = 0, hi: int | None = None) -> Array:
        lo, hi = max(lo, self.head), self.steps.count if hi is None else hi
        positions = np.flatnonzero(self.steps.data["flags"][lo:hi] & r.LIVE)
        positions += lo
        return positions

    def prioritize_from(self, step_id: int, highest: float) -> None:
        """In a reader whose writer sets no priorities, give new steps the highest that it knows."""
        if highest != 1 and not self.priorities.is_stored:
            ids = self.describe(self.live_positions(self.position_from(step_id))).ids
            self.priorities.update(ids, np.full(len(ids), highest, np.float64))

    def describe(self, positions: Array) -> Steps:
        out = np.empty((4, positions.size), np.int64)
        lookup.describe(self.steps.data, positions.ravel(), out)
        if positions.ndim != 1:
            out = out.reshape(4, *positions.shape)
        return Steps(positions, out[0], out[1], out[2], out[3])

    def episode_records(self) -> Array:
        return self.episodes.data[: self.episodes.count]

    def find_episodes(self, ids: Array) -> Array:
        """Each episode's record, or -1 if it has no live step."""
        found = np.empty(ids.size, np.int64)
        lookup.find_episodes(self.episodes.data, self.episodes.count, ids.flatten(), found)
        return found

    def episode_positions(self, records: Array) -> Array:
        positions = np.empty(int(self.episodes.data["live"][records].sum()), np.int64)
        lookup.list_episode_steps(self.steps.data, self.episodes.data, records, positions)
        return positions

    def add_mutable(self, name: str, field: Field) -> Table:
        table = self.mutable[name] = Table(f"fields/{name}", field.dtype, self.scratch, field.shape)
        table.reserve(self.steps.count)
        table.count = self.steps.count
        return table

    def add_stream(self) -> int:
        self.streams.reserve(self.streams.count + 1)
        self.streams.data[self.streams.count] = r.NEW_STREAM
        self.streams.count += 1
        return self.streams.count - 1

    def place(
        self,
        keeping: Keeping,
        owners: Array,
        events: Array,
        slot: int,
        priorities: Array | None,
        mutable: Mapping[str, Array],
    ) -> Array:
        """Offer the steps that lie in the tail from `slot` on, and return their ids."""
        if priorities is not None:
            self.priorities.require_table()
        ids, done = np.empty(len(events), np.int64), 0
        while done < len(ids):
            start = self._make_room(len(ids) - done)
            arrivals = owners[done:], events[done:], slot + done, ids[done:]
            count = links.place(self._for_kernels(), self.generator, *keeping, *arrivals)
            end = self.steps.count = self.uses.count = int(self.counters[r.END])
            self.episodes.count = int(self.counters[r.EPISODES])
            kept: Any = slice(done, done + count)
            if end - start != count:
                kept = done + np.flatnonzero(ids[kept] >= 0)
            for name, table in self.mutable.items():
                table.data[start:end], table.count = mutable[name][kept], end
            self.priorities.append(start, None if priorities is None else priorities[kept])
            self._note_change()
            done += count
        return ids

    def cut(self, owner: int) -> None:
        """End a stream's open episode, if it has one."""
        stream = self.streams.data[owner]
        if stream["ended"] == r.OPEN:
            links.cut_episode(self._for_kernels(), owner)
            stream["ended"] = r.CUT
        self.streams.dirty[owner] = CHANGED
        self.version += 1

    def cut_all(self) -> None:
        for owner in np.flatnonzero(self.streams.data["ended"][: self.streams.count] == r.OPEN):
            self.cut(int(owner))

    def remove(self, positions: Array, by_hand: bool) -> int:
        count = links.remove(self._for_kernels(), positions.flatten(), by_hand)
        if count:  # There is room again, so the episode reservoir stops turning episodes away.
            self.counters[r.THRESHOLD] = r.NO_THRESHOLD
            self.counters[r.OFFERED] *= len(self) > 0
            self._after_removal()
        return count

    def count_uses(self, positions: Array) -> None:
        """Add a use to each of these positions that is not padding."""
        self.counters[r.SAMPLED] += links.count_uses(self.uses.data, self.uses.dirty, positions)

    def fit(self, keeping: Keeping) -> None:
        """Evict down to a new capacity."""
        if len(self) > keeping.capacity:
            links.evict_down_to(self._for_kernels(), self.generator, *keeping)
            self._after_removal()

    def relocate(self, segment: int, ids: Array, rows: Array) -> None:
        """Point those of the ids that are still live at their rows in a new segment."""
        self.segments.reserve(segment + 1)
        self.segments.count = max(self.segments.count, segment + 1)
        rows = rows + (segment << self.segment_shift)
        links.relocate(self._for_kernels(), self.find(ids), rows)

    def drop_dead_episodes(self, lazily: bool) -> Array:
        """Forget the ended episodes that have no live step, and return their ids.

        `lazily` waits until they are a large share of the table.
        """
        needed = int(self.counters[r.LIVE_EPISODES]) + self.streams.count
        if lazily and self.episodes.count <= needed + needed // 2 + SLACK // 16:
            return np.zeros(0, np.int64)
        records = self.episode_records()
        keep = (records["live"] > 0) | (records["ended"] == r.OPEN)
        dropped = records["id"][~keep]
        if len(dropped):
            self.episodes.keep(keep)
            self._key_bounds[:] = r.NO_THRESHOLD
            self.counters[r.EPISODES] = self.episodes.count
            self.version += 1
        return dropped

    def renumber_links(self, keep: Array) -> None:
        """Rewrite every stored position for the squeeze that keeps these step records."""
        kept_so_far = scratch_array(self.scratch, (len(keep),), np.int32)
        np.cumsum(keep, dtype=np.int32, out=kept_so_far)
        neighbours = [(self.steps, "before"), (self.steps, "after")]
        for table, name in [*neighbours, (self.episodes, "first"), (self.streams, "last")]:
            links.renumber(table.data[name][: table.count], kept_so_far)
        self.layout += 1
        self.priorities.drop_tree()

    def _for_kernels(self) -> links.Tables:
        steps, episodes, streams, segments = self.steps, self.episodes, self.streams, self.segments
        if len(self._key_bounds) * links.KEY_BLOCK <= len(episodes.data):
            self._key_bounds = np.full(len(episodes.data) // links.KEY_BLOCK + 1, r.NO_THRESHOLD)
        return links.Tables(
            *(steps.data, steps.dirty, episodes.data, episodes.dirty, streams.data, streams.dirty),
            *(segments.data, segments.dirty, self.uses.data, self.counters, self._removed),
            *(self._key_bounds, self.segment_shift),
        )

    def _make_room(self, arriving: int) -> int:
        """Prepare for new steps, and return the position of the first."""
        if self.steps.count == self.counters[r.LIMIT]:
            self._squeeze()
        if self.steps.reserve(self.steps.count + arriving):
            self.priorities.drop_tree()
        for table in (self.uses, *self.mutable.values()):
            table.reserve(self.steps.count + arriving)
        self.episodes.reserve(self.episodes.count + arriving)
        return self.steps.count

    def _squeeze(self) -> None:
        live = len(self)
        if live < self.steps.count:
            keep = (self.steps.data["flags"][: self.steps.count] & r.LIVE).view(bool)
            self.renumber_links(keep)
            for table in self.step_tables():
                table.keep(keep)
        self.counters[[r.HEAD, r.END]] = 0, live
        self.counters[r.LIMIT] = min(live + max(live // 2, SLACK), r.MAX_POSITIONS)

    def _after_removal(self) -> None:
        self._note_change()
        if self.steps.count - len(self) > max(len(self) // 2, SLACK):
            self._squeeze()

    def _note_change(self) -> None:
        self.version += 1
        count = self._removed[0]
        if count >= len(self._removed):
            self.priorities.drop_tree()
        elif count:
            self.priorities.refresh(self._removed[1 : count + 1])
        self._removed[0] = 0
