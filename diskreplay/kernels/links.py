"""Adding steps to the index, and removing them.

Every changed record is marked dirty, and every removed position is noted. Every record that these
touch must be loaded first, and none of them allocates.
"""

from typing import Any

import cython
from cython import cast, cfunc
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import (
    Bytes,
    Floats,
    Ints,
    View,
    Words,
    i64,
    u64,
)
from cython.cimports.libc.math import isnan
from cython.cimports.libc.string import memcpy

cnp.import_array()

# An arriving step's event, and the rules of eviction, as index/records.py has them.
_ENDING = cython.declare(i64, 3)
_BEGINS = cython.declare(i64, 4)
_CUTS_PREVIOUS = cython.declare(i64, 8)
_BEGINS_ON_FINAL_OBS = cython.declare(i64, 16)
_CUT_BEFORE = cython.declare(i64, 32)
_CUT_AFTER = cython.declare(i64, 64)
_FIFO = cython.declare(i64, 0)
_STEP_RESERVOIR = cython.declare(i64, 1)
_EPISODE_RESERVOIR = cython.declare(i64, 2)
_NO_THRESHOLD = cython.declare(i64, 1 << 62)
_MOST_USES = cython.declare(i64, 0xFFFFFFFF)

# The episode reservoir keeps an upper bound on the live keys in each block of this many records.
KEY_BLOCK = 256
_KEY_BLOCK = cython.declare(i64, KEY_BLOCK)


def digest(rows: cnp.ndarray, digests: cnp.ndarray) -> None:
    """Add each row to its digest, as a sum of its words, each scrambled with a salt of its own."""
    count, start, out = n.size_of(digests), n.bytes_of(rows), n.words(digests)
    size: i64 = cnp.PyArray_NBYTES(rows) // max(count, 1)
    step: u64 = 0x9E3779B97F4A7C15
    thread = n.release_gil(size * count > 2**22)
    for row in range(count):
        salt = n.scramble(out[row])
        total: u64 = 0
        rest: u64 = 0
        for word in range(size >> 3):
            salt += step
            total += n.scramble(n.load(start + 8 * word, 8) ^ salt)
        for offset in range(size & ~7, size):
            rest = rest << 8 | start[offset]
        out[row], start = total + n.scramble(rest ^ (salt + step)), start + size
    n.restore_gil(thread)


@cfunc
def _boundary(stream: cython.pointer[n.Stream], event: i64, obs: Words, after: Words) -> i64:
    """Complete an event from the digests of `obs` and `next_obs`, and move its stream along."""
    continues: cython.bint = obs == cython.NULL or obs[0] == stream.digest
    if stream.ended != n.OPEN:
        event |= _BEGINS
        if obs != cython.NULL and continues and stream.ended != n.CUT:
            event |= _BEGINS_ON_FINAL_OBS
    elif not continues:
        event |= _BEGINS | _CUTS_PREVIOUS
    stream.ended = event & _ENDING
    stream.awaits_reset = stream.ended != n.OPEN
    if after != cython.NULL:
        stream.digest = after[0]
    return event


@cfunc
def _entry(digests: Words, count: i64, at: i64) -> Words:
    return digests + at if count else cython.NULL


def find_boundaries(
    streams: cnp.ndarray, owners: cnp.ndarray, obs: cnp.ndarray, after: cnp.ndarray, events: Any
) -> None:
    """As placing would, but in a copy of some streams' records."""
    records = cast(cython.pointer[n.Stream], n.items_of(streams, cython.sizeof(n.Stream)))
    owner, event, known = n.int32s(owners), n.items_of(events, 1), n.size_of(obs)
    before, following = n.words(obs), n.words(after)
    for i in range(n.size_of(events)):
        event[i] = _boundary(
            records + owner[i], event[i], _entry(before, known, i), _entry(following, known, i)
        )


@cython.final
@cython.cclass
class Linker:
    """An `Index`, for as long as none of its tables grows, is loaded or is replaced."""

    steps: View
    streams: View
    segments: View
    uses: View
    episodes: n.Sorted
    counters: n.CountersPointer
    generator: Words
    removed: Ints  # A count of the positions removed, and then as many of them as fit.
    removed_room: i64
    key_bounds: Ints
    segment_shift: i64
    index: Any

    def __init__(self, index: Any) -> None:
        self.steps, self.uses = n.view_of(index.steps), n.view_of(index.uses)
        self.streams, self.segments = n.view_of(index.streams), n.view_of(index.segments)
        self.episodes, self.generator = n.sorted_of(index.episodes), n.words(index.generator)
        self.counters = cast(n.CountersPointer, n.ints(index.counters))
        self.removed, self.removed_room = n.ints(index.removed), len(index.removed)
        self.key_bounds = n.ints(index.key_bounds) if len(index.key_bounds) else cython.NULL
        self.segment_shift, self.index = index.segment_shift, index

    def place(self, rule: i64, capacity: i64, offer: Any, done: i64, slot: i64) -> i64:
        """Offer steps from number `done` on, up to the limit of positions. Returns how far it got.

        The offer's first step lies in the tail at `slot`.
        """
        owners, events, ids = n.int32s(offer.owners), n.items_of(offer.events, 1), n.ints(offer.ids)
        obs, after, known = n.words(offer.obs), n.words(offer.next_obs), n.size_of(offer.obs)
        count = n.size_of(offer.ids)
        while done < count and self.counters.end < self.counters.limit:
            owner = owners[done]
            if events[done] & _CUT_BEFORE:
                self._cut_stream(owner)
            events[done] = _boundary(
                self._stream(owner),
                events[done],
                _entry(obs, known, done),
                _entry(after, known, done),
            )
            ids[done] = self._offer(rule, capacity, owner, events[done], n.TAIL + slot + done)
            if events[done] & _CUT_AFTER:
                self._cut_stream(owner)
            done += 1
        self.index.steps.count = self.index.uses.count = self.counters.end
        self.index.episodes.count = self.counters.episodes
        return done

    def cut(self, owners: cnp.ndarray) -> None:
        for owner in n.ints(owners)[: n.size_of(owners)]:
            self._cut_stream(owner)

    def note_resets(self, owners: cnp.ndarray) -> None:
        for owner in n.int32s(owners)[: n.size_of(owners)]:
            self._stream(owner).awaits_reset = 0

    def remove(self, positions: cnp.ndarray, by_hand: cython.bint) -> Any:
        """Remove those of the positions that are live. Returns how many were, and their uses."""
        count: i64 = 0
        uses: i64 = 0
        for at in n.ints(positions)[: n.size_of(positions)]:
            if at >= 0 and n.step_at(self.steps, at).flags & n.LIVE:
                count, uses = count + 1, uses + n.count_at(self.uses, at)[0]
                if by_hand:
                    self.counters.deleted += 1
                    self._unlink(at)
                else:
                    self._evict(at)
        return count, uses

    def evict_down_to(self, rule: i64, capacity: i64) -> None:
        self._evict_down_to(rule, capacity)

    def set_edges(self, records: Any, firsts: Any, lasts: Any, lengths: Any) -> None:
        """Have some episodes begin at a step, and be cut after another, unless that is -1."""
        first, last = n.ints(firsts), n.ints(lasts)
        for i in range(n.size_of(records)):
            episode = self._episode(n.ints(records)[i])
            episode.length = n.ints(lengths)[i]
            self._step(first[i]).flags |= n.FIRST
            if last[i] >= 0:
                self._step(last[i]).flags |= n.LAST
                episode.ended = n.CUT

    def relocate(self, positions: cnp.ndarray, rows: cnp.ndarray, segment: i64) -> None:
        """Point steps at their rows in a new segment."""
        at, row = n.ints(positions), n.ints(rows)
        for i in range(n.size_of(positions)):
            if at[i] >= 0:
                step = self._step(at[i])
                self._count_in_segment(step.row, -1)
                step.row = (segment << self.segment_shift) + row[i]
                self._count_in_segment(step.row, 1)

    # Each of these three gives a record to be changed.

    @cython.inline
    @cfunc
    @cython.exceptval(check=False)
    def _step(self, at: i64) -> n.StepPointer:
        n.mark(self.steps, at)
        return n.step_at(self.steps, at)

    @cython.inline
    @cfunc
    @cython.exceptval(check=False)
    def _episode(self, at: i64) -> n.EpisodePointer:
        n.mark(self.episodes.table, at)
        return n.episode_at(self.episodes.table, at)

    @cython.inline
    @cfunc
    @cython.exceptval(check=False)
    def _stream(self, owner: i64) -> cython.pointer[n.Stream]:
        n.mark(self.streams, owner)
        return n.stream_at(self.streams, owner)

    @cython.inline
    @cfunc
    @cython.exceptval(check=False)
    def _record_of(self, episode_id: i64) -> i64:
        # Only a forged page can lack it.
        return max(n.find(self.episodes, episode_id), self.episodes.table.start)

    @cython.inline
    @cfunc
    @cython.exceptval(check=False)
    def _count_in_segment(self, row: i64, change: i64) -> cython.void:
        if row < n.TAIL:
            n.count_at(self.segments, row >> self.segment_shift)[0] += change
            n.mark(self.segments, row >> self.segment_shift)

    @cfunc
    def _offer(self, rule: i64, capacity: i64, owner: i64, event: i64, row: i64) -> i64:
        """Returns the step's id, or -1 if it is turned away."""
        counters, stream = self.counters, n.stream_at(self.streams, owner)
        if event & _CUTS_PREVIOUS:
            self._cut_episode(owner)
        if event & _BEGINS:
            self._begin_episode(rule, owner)
        record = self._record_of(stream.episode)
        episode = self._episode(record)
        episode.length, episode.ended = episode.length + 1, event & _ENDING
        counters.offered += 1
        is_admitted: cython.bint = not stream.turned_away
        if rule == _STEP_RESERVOIR and counters.live >= capacity:
            is_admitted = n.next_below(self.generator, counters.offered) < capacity
            self._evict_down_to(rule, capacity - is_admitted)
        if is_admitted:
            self._link(record, row, event)
            self._evict_down_to(rule, capacity)
            return counters.next_id - 1
        stream.gap = 1
        if stream.last >= 0:
            self._step(stream.last).flags |= n.GAP_AFTER
        return -1

    @cfunc
    @cython.exceptval(check=False)
    def _begin_episode(self, rule: i64, owner: i64) -> cython.void:
        counters, stream = self.counters, n.stream_at(self.streams, owner)
        episode = n.episode_at(self.episodes.table, counters.episodes)
        episode.id = stream.episode = counters.next_episode
        episode.key = n.next_below(self.generator, 1 << 53) if rule == _EPISODE_RESERVOIR else 0
        episode.length, episode.live, episode.first, episode.stream = 0, 0, -1, owner
        stream.turned_away = episode.key >= counters.threshold
        self.episodes.table.count = counters.episodes = counters.episodes + 1
        counters.next_episode += 1

    @cfunc
    @cython.exceptval(check=False)
    def _link(self, record: i64, row: i64, event: i64) -> cython.void:
        counters, episode = self.counters, n.episode_at(self.episodes.table, record)
        at, stream = counters.end, n.stream_at(self.streams, episode.stream)
        step = n.step_at(self.steps, at)
        step.id, step.row, step.episode = counters.next_id, row, episode.id
        step.before, step.after = stream.last, -1
        step.flags = n.LIVE | n.GAP_BEFORE * stream.gap | n.FIRST * (event & _BEGINS != 0)
        step.flags |= n.LAST * (event & _ENDING != n.OPEN)
        step.flags |= n.TERMINAL * (event & _ENDING == n.TERMINATED)
        n.count_at(self.uses, at)[0] = 0
        if stream.last >= 0:
            self._step(stream.last).after = at
        stream.last, stream.gap = at, 0
        if episode.live == 0:
            episode.first = at
            counters.live_episodes += 1
            if self.key_bounds != cython.NULL:
                bound = self.key_bounds + record // _KEY_BLOCK
                bound[0] = max(bound[0], episode.key)
        episode.live += 1
        counters.end, counters.next_id = at + 1, counters.next_id + 1
        counters.live, counters.added = counters.live + 1, counters.added + 1

    @cfunc
    @cython.exceptval(check=False)
    def _cut_episode(self, owner: i64) -> cython.void:
        stream = n.stream_at(self.streams, owner)
        self._episode(self._record_of(stream.episode)).ended = n.CUT
        if stream.last >= 0 and not stream.gap:
            self._step(stream.last).flags |= n.LAST

    @cfunc
    @cython.exceptval(check=False)
    def _cut_stream(self, owner: i64) -> cython.void:
        stream = self._stream(owner)
        if stream.ended == n.OPEN:
            self._cut_episode(owner)
            stream.ended = n.CUT

    @cfunc
    @cython.exceptval(check=False)
    def _unlink(self, at: i64) -> cython.void:
        counters, step = self.counters, self._step(at)
        episode = self._episode(self._record_of(step.episode))
        step.flags &= ~n.LIVE
        episode.live -= 1
        if episode.first == at:
            episode.first = step.after if episode.live else -1
        if step.before >= 0:
            before = self._step(step.before)
            before.after, before.flags = step.after, before.flags | n.GAP_AFTER
        if step.after >= 0:
            after = self._step(step.after)
            after.before, after.flags = step.before, after.flags | n.GAP_BEFORE
        else:
            stream = self._stream(episode.stream)
            stream.last, stream.gap = step.before, 1
        self._count_in_segment(step.row, -1)
        counters.live -= 1
        counters.live_episodes -= episode.live == 0
        while counters.head < counters.end and not self._is_live(counters.head):
            counters.head += 1
        self.removed[0] += 1
        if self.removed[0] < self.removed_room:
            self.removed[self.removed[0]] = at

    @cython.inline
    @cfunc
    @cython.exceptval(check=False)
    def _is_live(self, at: i64) -> cython.bint:
        return n.step_at(self.steps, at).flags & n.LIVE

    @cfunc
    @cython.exceptval(check=False)
    def _evict(self, at: i64) -> cython.void:
        self.counters.evicted += 1
        self.counters.uses_at_eviction += n.count_at(self.uses, at)[0]
        self._unlink(at)

    @cfunc
    @cython.exceptval(check=False)
    def _evict_down_to(self, rule: i64, capacity: i64) -> cython.void:
        counters = self.counters
        while counters.live > capacity:
            at = counters.head
            if rule == _STEP_RESERVOIR:
                at += n.next_below(self.generator, counters.end - at)
            if rule == _EPISODE_RESERVOIR:
                self._evict_episode()
            elif at < counters.end and self._is_live(at):
                self._evict(at)
            elif rule == _FIFO:  # Only a forged page can have no live step at the head.
                return

    @cfunc
    @cython.exceptval(check=False)
    def _evict_episode(self) -> cython.void:
        """Evict the episode with the largest key, and turn away larger keys from now on."""
        episode = n.episode_at(self.episodes.table, self._largest_key())
        while episode.live:
            self._evict(episode.first)
        # An episode too long to fit by itself must not shut out all that follow it.
        self.counters.threshold = episode.key if self.counters.live else _NO_THRESHOLD
        if n.stream_at(self.streams, episode.stream).episode == episode.id:
            self._stream(episode.stream).turned_away = 1

    @cfunc
    def _largest_key(self) -> i64:
        """Search the block with the highest bound, lowering it, until a bound proves exact."""
        episodes, bounds = self.episodes.table, self.key_bounds
        while True:
            block = episodes.start // _KEY_BLOCK
            for other in range(block, (episodes.count + _KEY_BLOCK - 1) // _KEY_BLOCK):
                block = other if bounds[other] > bounds[block] else block
            largest: i64 = 0
            key: i64 = -1
            first = block * _KEY_BLOCK
            for record in range(
                max(first, episodes.start), min(first + _KEY_BLOCK, episodes.count)
            ):
                episode = n.episode_at(episodes, record)
                if episode.live and episode.key > key:
                    largest, key = record, episode.key
            if key == bounds[block]:
                return largest
            bounds[block] = key


def append_admitted(table: Any, values: cnp.ndarray, ids: cnp.ndarray) -> None:
    """Give a table the values of the offered steps that got an id."""
    view, source, admitted = n.view_of(table), n.bytes_of(values), n.ints(ids)
    for i in range(n.size_of(ids)):
        if admitted[i] >= 0:
            memcpy(n.record_at(view, view.count), source + i * view.record_bytes, view.record_bytes)
            view.count += 1
    table.count = view.count


def append_priorities(table: Any, given: cnp.ndarray, ids: cnp.ndarray, highest: float) -> float:
    """As `append_admitted`. NaN, or nothing `given`, is the highest so far, which it returns."""
    view, values, admitted = n.view_of(table), n.floats(given), n.ints(ids)
    are_given: cython.bint = n.size_of(given) > 0
    for i in range(n.size_of(ids)):
        if admitted[i] >= 0:
            value = values[i] if are_given and not isnan(values[i]) else highest
            cast(Floats, n.record_at(view, view.count))[0], highest = value, max(highest, value)
            view.count += 1
    table.count = view.count
    return highest


def renumber(links: cnp.ndarray, start: i64, kept_so_far: cnp.ndarray) -> None:
    """Follow a squeeze, in a column of some records. A dead one's stale link may lead anywhere."""
    link, stride = cast(Bytes, cnp.PyArray_DATA(links)), cnp.PyArray_STRIDE(links, 0)
    kept, count = n.int32s(kept_so_far), n.size_of(kept_so_far)
    for i in range(n.size_of(links)):
        at: i64 = cast(cython.int, n.load(link + i * stride, 4)) - start
        n.store(link + i * stride, kept[at] - 1 if 0 <= at < count else -1, 4)


def count_uses(index: Any, positions: cnp.ndarray, is_writer: cython.bint) -> cython.bint:
    """Count the positions that are not padding. A writer also adds a use to each.

    False, and nothing is counted, if a page lacks.
    """
    uses, at, size = n.view_of(index.uses), n.ints(positions), n.size_of(positions)
    counters, is_lacking = cast(n.CountersPointer, n.ints(index.counters)), False
    for i in range(size if is_writer else 0):
        is_lacking |= n.lacks(uses, at[i])
        n.prefetch(uses.data + 4 * at[i])
    for i in range(0 if is_lacking else size):
        counters.sampled += at[i] >= 0
        if at[i] >= 0 and is_writer:
            n.count_at(uses, at[i])[0] += n.count_at(uses, at[i])[0] < _MOST_USES
            n.mark(uses, at[i])
    return not is_lacking
