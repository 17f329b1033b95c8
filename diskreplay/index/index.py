"""The index: its tables, and the changes that keep them consistent."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.index import lookups
from diskreplay.index import records as r
from diskreplay.index.numbers import Numbers
from diskreplay.index.priorities import Priorities, pad_like
from diskreplay.index.table import Table
from diskreplay.index.undo import undone_on_failure
from diskreplay.kernels import links
from diskreplay.kernels import tables as kernels
from diskreplay.kernels.rng import new_generator
from diskreplay.native.sparse import Scratch
from diskreplay.schema.field import table_dtype
from diskreplay.schema.schema import Schema
from diskreplay.storage.pages import Shelf

# Dead records are let be until there are this many, however few are live.
SLACK = 1024
# An index whose live steps take more than this is large. One of twice the size is paged.
SMALL_BYTES = 2**20

# A large table is squeezed only when it has this many dead records among each live one.
_CROWDED = 7
_NOTED_REMOVALS = 2**16
_EVICTIONS_AHEAD = 4096
_NONE = np.zeros(0, np.int64)
# A squeeze that meets one of these is left for later.
_SETBACKS = MemoryError, OSError, CorruptionError


class Keeping(NamedTuple):
    """An eviction rule from `records`, and the capacity that it keeps to."""

    rule: int
    capacity: int


class Offer(NamedTuple):
    """Steps to be placed, as columns.

    Attributes:
        events: how each ends its episode. Placing adds where episodes begin.
        obs, next_obs: their digests, or nothing in a store without `next_obs`.
        priorities: NaN is the highest seen, and so is nothing for all.
        ids: placing fills it, with -1 for a step that is turned away.
    """

    owners: Array
    events: Array
    obs: Array
    next_obs: Array
    priorities: Array
    ids: Array


class Steps(NamedTuple):
    """The index's entries for some positions, each array shaped like them."""

    positions: Array
    ids: Array
    episodes: Array
    refs: Array
    flags: Array


class Index:
    """Removal marks a record dead. Dead records are squeezed out at moments that depend only on
    the calls made, so positions, and the draws made by position, repeat after a reopening. A
    large index drops its oldest dead pages instead, which moves no record.

    The steps at the positions that any method returns are loaded, and stay so during a call.

    Each change is all or nothing. It first loads and allocates, which may fail, and then runs
    kernels, which cannot. What follows them is either derived or can be left undone.

    Attributes:
        version: rises when steps come or go.
        layout: rises when positions change.
        segment_shift: log2 of the rows in a segment.
        removals, uses_at_removal: the steps that `remove` has taken since loading, and their uses.
        is_torn: Python itself failed in the middle of a change, so no commit may follow.
    """

    def __init__(self, scratch: str | None, seed: int = 0, shelf: Shelf | None = None) -> None:
        self.scratch, self.shelf = Scratch(scratch), shelf or Shelf()
        self.steps = self.new_table("steps", r.STEP)
        self.uses = self.new_table("uses", np.uint32)
        self.episodes = self.new_table("episodes", r.EPISODE)
        self.streams = self.new_table("streams", r.STREAM)
        self.segments = self.new_table("segments", np.int32)  # Live steps by number. Never paged.
        self.priorities = Priorities(self.steps, self.scratch)
        self.mutable: dict[str, Table] = {}
        self.counters = np.zeros(len(r.COUNTERS), np.int64)
        self.counters[[r.LIMIT, r.THRESHOLD]] = SLACK, r.NO_THRESHOLD
        self.generator = new_generator(seed)
        self.version = self.layout = self.segment_shift = 0
        self.removals = self.uses_at_removal = 0
        self.is_torn = False
        self.removed = np.zeros(_NOTED_REMOVALS, np.int64)
        self.key_bounds = _NONE
        self._are_streams_ready = False  # Whether each one's newest step and episode are loaded.
        self._oldest_needed = 0, 0  # The episode table's moves, and a record at or before it.
        self._ready_until = 0  # The count of removals up to which the oldest steps are loaded.

    def __len__(self) -> int:
        return int(self.counters[r.LIVE_STEPS])

    @property
    def head(self) -> int:
        return int(self.counters[r.HEAD])

    @property
    def next_id(self) -> int:
        return int(self.counters[r.NEXT_ID])

    @cached_property
    def numbers(self) -> Numbers:
        return Numbers(self.steps, self.episodes)

    def step_tables(self) -> list[Table]:
        """The tables with a record for each step."""
        optional = [self.priorities.table] if self.priorities.table else []
        return [self.steps, self.uses, *optional, *self.mutable.values()]

    def tables(self) -> list[Table]:
        summaries = [self.steps.fences, self.episodes.fences, self.priorities.masses]
        return [
            *self.step_tables(),
            self.episodes,
            self.streams,
            self.segments,
            *filter(None, summaries),
        ]

    def new_table(self, name: str, dtype: Any, shape: tuple[int, ...] = ()) -> Table:
        return Table(name, dtype, self.scratch, shape, self.shelf)

    @property
    def is_paged(self) -> bool:
        return any(table.is_paged for table in self.tables())

    def find(self, ids: Array) -> Array:
        """Each id's position, or -1 if it is gone."""
        self.steps.load_ids(ids)
        return kernels.find_live(self.steps, ids, False)

    def position_from(self, step_id: int) -> int:
        return self.steps.position_from(step_id)

    def live_positions(self, lo: int = 0, hi: int | None = None) -> Array:
        lo, hi = max(lo, self.head), self.steps.count if hi is None else hi
        self.steps.load_range(lo, hi)
        positions = np.flatnonzero(self.steps.span(lo, hi)["flags"] & r.LIVE)
        positions += lo
        return positions

    def start_of_newest(self, lo: int, hi: int, count: int) -> int:
        """The position from which the newest `count` live steps between two positions lie."""
        while count and lo < hi:
            first = max(hi - max(count, SLACK), lo)
            self.steps.load_range(first, hi)
            hi, count = kernels.start_of_newest(self.steps, first, hi, count)
        return hi

    def load_around(self, positions: Array, back: int, ahead: int, across: bool = False) -> None:
        """Load some steps, and those of their streams that a window around each may reach."""
        if self.steps.absent:
            if back:
                self.steps.load_along(positions, back, False, r.FIRST | r.GAP_BEFORE)
            if ahead:
                self.steps.load_along(positions, ahead, True, r.GAP_AFTER | r.LAST * (not across))
            self.steps.load(positions)

    def prioritize_from(self, step_id: int, highest: float) -> None:
        """In a reader whose writer sets no priorities, give new steps the highest that it knows."""
        if highest != 1 and not self.priorities.is_stored:
            ids = self.describe(self.live_positions(self.position_from(step_id))).ids
            self.priorities.update(ids, np.full(len(ids), highest, np.float64))

    def describe(self, positions: Array) -> Steps:
        self.steps.load(positions)
        return Steps(positions, *kernels.describe(self.steps, positions))

    def episode_records(self, ids: range = range(2**63)) -> Array:
        """A copy of those with a live step, in a range of ids."""
        edges = (min(edge, int(self.counters[r.NEXT_EPISODE])) for edge in (ids.start, ids.stop))
        lo, hi = (self.episodes.position_from(edge) for edge in edges)
        self.episodes.load_range(lo, hi)
        records = self.episodes.span(lo, hi)
        return records[records["live"] > 0]

    def find_episodes(self, ids: Array) -> Array:
        return lookups.find_episodes(self.episodes, ids)

    def episode_span(self) -> range:
        """The ids from the oldest episode that is live or open, whatever has been dropped."""
        episodes = self.episodes
        moves, at = self._oldest_needed
        at = max(at if moves == episodes.moves else 0, episodes.start)
        while at < episodes.count:
            some = episodes.read(np.arange(at, min(at + 64, episodes.count)))
            if (is_needed := are_needed(some)).any():
                self._oldest_needed = episodes.moves, at + int(is_needed.argmax())
                return range(some["id"][is_needed.argmax()], self.counters[r.NEXT_EPISODE])
            at += len(some)
        return range(0)

    def episode_positions(self, records: Array) -> Array:
        return lookups.members_of(self.steps, self.episodes.read(records))

    def mutable_tables(self, schema: Schema) -> dict[str, Table]:
        """A table for each of a schema's mutable fields, by its new name. New ones are zero."""
        known, tables = {table.name: table for table in self.mutable.values()}, {}
        for name in schema.mutable:
            key, field = f"fields/{schema.home(name)}", schema.fields[name]
            tables[name] = known.get(key) or pad_like(
                self.new_table(key, table_dtype(field), field.shape), self.steps
            )
        return tables

    def adopt_mutable(self, tables: dict[str, Table]) -> None:
        for table in set(self.mutable.values()) - set(tables.values()):
            table.directory.drop(list(table.directory.files))
        self.mutable = tables

    def forget_uses(self) -> None:
        with undone_on_failure(self.uses.parts()):
            self.uses.replace(_NONE)
            pad_like(self.uses, self.steps)

    def add_stream(self) -> int:
        self.streams.reserve(self.streams.count + 1)
        self.streams.data[self.streams.count] = r.NEW_STREAM
        self.streams.count += 1
        return self.streams.count - 1

    def prepare(self, keeping: Keeping, arriving: int) -> None:
        """Load all that placing this many steps may touch, so that placing them cannot fail."""
        if not self._is_whole():
            self._prepare_streams()
            for table in (*self.step_tables(), self.episodes):
                table.reserve(table.count + 1)  # Loads its last page.
            excess = len(self) + arriving - keeping.capacity
            if excess > 0 and keeping.rule != r.FIFO:
                for table in (self.steps, self.uses, self.episodes):
                    table.load_range()
            elif excess > 0:
                self._prepare_oldest(excess)
        if keeping.rule == r.EPISODE_RESERVOIR and not len(self.key_bounds):
            self.key_bounds = np.full(1, r.NO_THRESHOLD)

    def place(
        self, keeping: Keeping, offer: Offer, slot: int, columns: Mapping[str, Array]
    ) -> None:
        """Offer the steps that lie in the tail from `slot` on, as `columns`."""
        count, done = len(offer.ids), 0
        if len(offer.priorities):
            self.priorities.require_table()
        self.prepare(keeping, count)
        if self.steps.count + count >= r.MAX_POSITIONS:
            self._squeeze(count)
        self._make_room(count)
        self.is_torn = True
        while done < count:
            if self.steps.count == self.counters[r.LIMIT]:
                self._pass_limit(count - done)
            start, first, done = (
                self.steps.count,
                done,
                self.linker().place(*keeping, offer, done, slot),
            )
            for name, table in self.mutable.items():
                links.append_admitted(table, columns[name][first:done], offer.ids[first:done])
            self.priorities.append(start, offer.priorities[first:done], offer.ids[first:done])
            self._note_change()
        self.is_torn = False

    def open_streams(self) -> Array:
        return np.flatnonzero(self.streams.all()["ended"] == r.OPEN)

    def cut(self, owners: Array | int) -> None:
        """End the open episode of a stream, or those of several."""
        if len(owners := np.array(owners, np.int64, ndmin=1)):
            self._prepare_streams()
            self.linker().cut(owners)
            self.version += 1

    def remove(self, positions: Array, by_hand: bool, cuts: Array = _NONE) -> int:
        """Remove those of the positions that are live, and end some streams' open episodes."""
        count = self._remove(positions.astype(np.int64).ravel(), by_hand, cuts)
        self._after_removal(count)
        return count

    def trim(self, records: Array, spans: Sequence[range]) -> None:
        """Make a span of each episode's live steps the whole of it."""
        positions, entries = self.episode_positions(records), self.episodes.read(records)
        lengths = entries["live"].astype(np.int64)
        starts, stops = (
            np.array([[span.start, span.stop] for span in spans], np.int64).reshape(-1, 2).T
        )
        offsets = lengths.cumsum() - lengths
        places = np.arange(len(positions)) - offsets.repeat(lengths)
        is_kept = (places >= starts.repeat(lengths)) & (places < stops.repeat(lengths))
        flags = self.steps.column("flags", positions)
        has_lost_end = (stops < lengths) | (
            flags[offsets + stops - 1] & (r.GAP_AFTER | r.LAST) == r.GAP_AFTER
        )
        has_gap = is_kept & (places > starts.repeat(lengths)) & (flags & r.GAP_BEFORE != 0)
        firsts = positions[offsets + starts]
        lasts = np.where(has_lost_end, positions[offsets + stops - 1], -1)
        lengths = stops - starts + np.add.reduceat(has_gap, offsets, dtype=np.int64)
        cuts = entries["stream"][has_lost_end & (entries["ended"] == r.OPEN)]
        count = self._remove(positions[~is_kept], True, cuts)
        self.linker().set_edges(records, firsts, lasts, lengths)
        self._after_removal(count)

    def set_endings(self, records: Array, lasts: Array, ending: int) -> None:
        """Say how some episodes end, given the positions of their last steps."""
        entries = self.episodes.read(records)
        self.cut(entries["stream"][entries["ended"] == r.OPEN])
        steps, entries["ended"] = self.steps.read(lasts), ending
        steps["flags"] &= ~np.uint8(r.TERMINAL)
        steps["flags"] |= r.LAST | r.TERMINAL * (ending == r.TERMINATED)
        self.steps.write(lasts, steps)
        self.episodes.write(records, entries)
        self.version += 1

    def _remove(self, positions: Array, by_hand: bool, cuts: Array) -> int:
        if not self._is_whole():
            self._prepare_removal(positions[positions >= 0])
            if (positions == self.head).any():
                self._prepare_oldest(len(positions))
        self.cut(cuts)
        linker, self.is_torn = self.linker(), True
        count, uses = linker.remove(positions, by_hand)
        self.removals, self.uses_at_removal = self.removals + count, self.uses_at_removal + uses
        if count:  # There is room again, so the episode reservoir stops turning episodes away.
            self.counters[r.THRESHOLD] = r.NO_THRESHOLD
        if count and not len(self):  # An empty store starts afresh.
            self.counters[r.OFFERED], self.priorities.highest = 0, 1.0
        return count

    def fit(self, keeping: Keeping) -> None:
        """Evict down to a new capacity."""
        if len(self) > keeping.capacity:
            self.prepare(keeping, 0)
            linker, before, self.is_torn = self.linker(), len(self), True
            linker.evict_down_to(*keeping)
            self._after_removal(before - len(self))

    def relocate(self, segment: int, ids: Array, rows: Array) -> None:
        """Point those of the ids that are still live at their rows in a new segment."""
        positions = self.find(ids)
        self.segments.pad(max(self.segments.count, segment + 1))
        self.linker().relocate(positions, rows, segment)

    def drop_dead_steps(self) -> None:
        """Let go of the pages before the oldest live step, if the steps are paged."""
        if (
            self.steps.is_paged
            and self.head >> self.steps.shift > self.steps.start >> self.steps.shift
        ):
            self.steps.drop_below(self.head)
            for table in self.step_tables()[1:]:
                table.begin_paging()
                table.drop_below(self.steps.start)
            _drop_summaries(self.steps, self.steps.fences, self.priorities.masses)
            self.priorities.follow_extent()

    def drop_dead_episodes(self, lazily: bool) -> Array:
        """Forget the ended episodes that have no live step, and return their ids.

        `lazily` waits until they are a large share of the table, or fill its oldest pages.
        """
        episodes, needed = self.episodes, int(self.counters[r.LIVE_EPISODES]) + self.streams.count
        dropped = self._drop_oldest_episodes() if episodes.is_paged else _NONE
        held, spare = episodes.count - episodes.start, needed // 2 + SLACK // 16
        if episodes.is_paged:
            spare = (
                _CROWDED * needed + SLACK if episodes.count < r.MAX_POSITIONS // 2 else held // 2
            )
            held = held if episodes.count < r.MAX_POSITIONS // 2 else episodes.count
        if lazily and held <= needed + spare:
            return dropped
        records = episodes.all()
        keep = are_needed(records)
        if episodes.start or not keep.all():
            dropped = np.append(dropped, records["id"][~keep])
            key_bounds = np.full(len(self.key_bounds), r.NO_THRESHOLD)
            with undone_on_failure(episodes.parts()):
                if episodes.is_paged:
                    episodes.replace(episodes.start + np.flatnonzero(keep))
                else:
                    episodes.keep(keep)
            self.key_bounds, self.counters[r.EPISODES] = key_bounds, episodes.count
            self.version += 1
        return dropped

    def renumber_links(self, keep: Array) -> None:
        """In a follower, rewrite every position for a squeeze of an index that is not paged."""
        kept_so_far = np.cumsum(keep, dtype=np.int32)
        ends = self.episodes.all()["first"], self.streams.all()["last"]
        for column in (*_neighbours(self.steps.all()), *ends):
            links.renumber(column, 0, kept_so_far)
        self.layout += 1
        self.priorities.drop_tree()

    def shed(self) -> None:
        """Bound what a pass over all the steps leaves loaded. Nobody may be holding positions."""
        for table in self.step_tables():
            for pages in table.shed():
                self.note_unloading(table, pages, has_changed=False)

    def note_unloading(self, table: Table, pages: range, has_changed: bool) -> None:
        self._are_streams_ready, self._ready_until = False, 0
        if table is self.steps or table is self.priorities.table:
            self.priorities.unbuild(pages, has_changed)

    def linker(self) -> links.Linker:
        episodes = self.episodes
        if 0 < len(self.key_bounds) * links.KEY_BLOCK <= episodes.room.stop:
            self.key_bounds = np.full(episodes.room.stop // links.KEY_BLOCK + 1, r.NO_THRESHOLD)
        episodes.load_ids(_NONE)
        return links.Linker(self)

    # Loading ahead of the kernels

    def _is_whole(self) -> bool:
        tables = self.episodes, self.streams, *self.step_tables()
        return not any([table.absent for table in tables])  # noqa: C419

    def _prepare_streams(self) -> None:
        if not self._are_streams_ready:
            streams = self.streams.all()
            self.steps.load(streams["last"])
            self.find_episodes(np.append(streams["episode"], self.counters[r.NEXT_EPISODE]))
            self._are_streams_ready = True

    def _prepare_removal(self, positions: Array) -> None:
        steps = self.steps.read(positions)
        live = steps[steps["flags"] & r.LIVE != 0]
        # After any removal the head moves past dead steps, which unloaded ones look like.
        head = np.arange(self.head, min(self.head + 1, self.steps.count))
        self.steps.load(np.concatenate([live["before"], live["after"], head]))
        self.find_episodes(live["episode"])
        self.uses.load(positions)
        self.streams.load_range()

    def _prepare_oldest(self, count: int) -> None:
        """Prepare to remove the oldest steps, and for the head to move on to the next."""
        removed = int(self.counters[r.EVICTED] + self.counters[r.DELETED])
        if removed + count < self._ready_until:
            return
        lo, found, size = self.head, 0, max(min(_EVICTIONS_AHEAD, 8 << self.steps.shift), 1)
        while found <= count + size // 2 and lo < self.steps.count:
            hi = min(lo + max(min(count - found, 2**18), 0) + size, self.steps.count)
            self._prepare_removal(positions := self.live_positions(lo, hi))
            lo, found = hi, found + len(positions)
        self._ready_until = removed + found

    # Squeezing

    def _make_room(self, arriving: int) -> None:
        for table in (*self.step_tables(), self.episodes):
            table.reserve(table.count + arriving)
        self.linker()  # It too may allocate.

    def _pass_limit(self, arriving: int) -> None:
        if self._is_due(len(self)):
            with suppress(*_SETBACKS):
                self._squeeze(arriving)
        self._set_limit()

    def _is_due(self, live: int) -> bool:
        """Whether to squeeze, at a moment for it. That is cheap when small, and rare when large."""
        if live * sum(table.record_bytes for table in self.step_tables()) <= SMALL_BYTES:
            return True
        holes = self.steps.count - self.head - live
        return holes > _CROWDED * live or self.steps.count == r.MAX_POSITIONS

    def _set_limit(self) -> None:
        room = max(len(self) // 2, SLACK)
        self.counters[r.LIMIT] = min(self.steps.count + room, r.MAX_POSITIONS)

    def _squeeze(self, arriving: int) -> None:
        """Close the gaps that dead steps have left, keeping room for the `arriving` ones."""
        if len(self) < self.steps.count:
            live, head = self.live_positions(), self.head
            records = np.unique(self.find_episodes(self.steps.column("episode", live)))
            owners = np.unique(self.episodes.read(records)["stream"]).astype(np.int64)
            episodes, streams = self.episodes.read(records), self.streams.read(owners)
            kept_so_far = self.scratch.array((self.steps.count - head,), np.int32)
            np.cumsum(self.steps.span(head, self.steps.count)["flags"] & r.LIVE, out=kept_so_far)
            is_paged = self.is_paged
            self._gather(live, is_paged, arriving)
            for column in (*_neighbours(self.steps.all()), episodes["first"], streams["last"]):
                links.renumber(column, head, kept_so_far)
            # A follower repeats the squeeze of a small index. It lacks the pages of a large one.
            self.episodes.put(records, episodes, is_news=is_paged)
            self.streams.put(owners, streams, is_news=is_paged)
            self.layout += 1
            self.priorities.drop_tree()
        self.counters[r.HEAD], self.counters[r.END] = 0, len(self)
        self._set_limit()

    def _gather(self, live: Array, is_paged: bool, arriving: int) -> None:
        tables, masses = self.step_tables(), self.priorities.masses
        for table in tables:
            table.load(live)
        keep = _NONE if is_paged else (self.steps.all()["flags"] & r.LIVE).view(bool)
        parts = [part for table in (*tables, masses) for part in table.parts()]
        with undone_on_failure([*parts, self.priorities]):
            for table in tables:
                table.replace(live) if is_paged else table.keep(keep)
            self._make_room(arriving)
            if is_paged:
                self.priorities.store_masses(None)

    def _drop_oldest_episodes(self) -> Array:
        episodes, size = self.episodes, 1 << self.episodes.shift
        stop = start = episodes.start
        has_dead = episodes.count - start - self.counters[r.LIVE_EPISODES] >= size
        while has_dead and stop + size < episodes.count:
            if are_needed(episodes.read(np.arange(stop, stop + size))).any():
                break
            stop += size
        dropped = episodes.span(start, stop)["id"].copy()
        episodes.drop_below(stop)
        _drop_summaries(episodes, episodes.fences)
        return dropped

    def _after_removal(self, count: int) -> None:
        if count:
            self._note_change()
        self.is_torn = False
        dead = self.steps.count - len(self)
        if count and dead > max(len(self) // 2, SLACK) and self._is_due(len(self)):
            with suppress(*_SETBACKS):
                self._squeeze(0)

    def _note_change(self) -> None:
        self.version += 1
        count = self.removed[0]
        if count >= len(self.removed):  # Too many to note, but each is marked as dirty.
            self.priorities.refresh_marked(self.steps.dirty)
        elif count:
            self.priorities.refresh(self.removed[1 : count + 1])
        self.removed[0] = 0


def _drop_summaries(table: Table, *summaries: Table | None) -> None:
    """Each has a record for each page of the table."""
    for summary in summaries:
        if summary and summary.is_paged:
            summary.drop_below(min(table.start >> table.shift, summary.count))


def _neighbours(steps: Array) -> tuple[Array, Array]:
    return steps["before"], steps["after"]


def are_needed(episodes: Array) -> Array:
    return (episodes["live"] > 0) | (episodes["ended"] == r.OPEN)
