"""The one writer of a store: the calls that add steps, and how those reach the index."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from diskreplay.backends.backend import Backend
from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.codecs.frames import copy_pixels
from diskreplay.errors import CorruptionError, StorageError, UsageError, reporting_memory
from diskreplay.index import records as r
from diskreplay.index.index import Offer
from diskreplay.index.table import Table
from diskreplay.native import maps
from diskreplay.schema import rollouts, steps
from diskreplay.schema.field import held_bytes, require_codec, varies
from diskreplay.schema.schema import Schema, common_length
from diskreplay.schema.steps import Arrival, Given, Name, RowOptions, StepCopier
from diskreplay.storage.array import plan_segment_rows
from diskreplay.storage.ragged import value_size
from diskreplay.storage.tail import Tail, longest_half, slot_bytes
from diskreplay.store import headers, interruptions
from diskreplay.store.access import Access
from diskreplay.store.connectors import Chain
from diskreplay.store.connectors import run as run_connectors
from diskreplay.store.state import State
from diskreplay.store.values import Values, as_batch
from diskreplay.store.writing import streams
from diskreplay.store.writing.advice import Advice
from diskreplay.store.writing.blocks import Blocks
from diskreplay.store.writing.committer import OPEN_RESERVE, Committer, Kind
from diskreplay.store.writing.compactor import Compactor
from diskreplay.store.writing.crowd import Crowd
from diskreplay.store.writing.encoder import Encoder
from diskreplay.store.writing.limiter import Limiter
from diskreplay.store.writing.observers import Observers
from diskreplay.store.writing.sealer import Sealer

LEAST_TAIL_BYTES = 2**20
# Half of the tail holds this many steps of each stream, in up to so many times its share of RAM.
RUN_STEPS, SPILL_FACTOR = 32, 8

_MOST_PENDING = 1024
_NO_PRIORITIES = np.zeros(0)
_NO_STREAMS: Array = np.zeros(0, np.int32)


class _Steps(NamedTuple):
    """What the index is to know of a call's steps, besides their values.

    Attributes:
        priorities: empty if none were given.
        cuts_before, cuts_after: whether the first begins an episode, and the last ends one.
        resets: the streams that await no reset afterwards.
        unmanaged: whether nothing has told us how their environments reset.
    """

    owners: Array
    priorities: Array = _NO_PRIORITIES
    cuts_before: bool = False
    cuts_after: bool = False
    resets: Array = _NO_STREAMS
    unmanaged: bool = False

    def part(self, start: int, stop: int) -> "_Steps":
        is_last = stop == len(self.owners)
        return _Steps(
            self.owners[start:stop],
            self.priorities[start:stop],
            self.cuts_before and not start,
            self.cuts_after and is_last,
            self.resets if is_last else _NO_STREAMS,
            self.unmanaged,
        )


class _Spare(NamedTuple):
    """A tail with room for a whole call beyond the usual slots, and room for its pictures."""

    tail: Tail
    pixels: dict[str, Array]

    @classmethod
    def reserve(cls, schema: Schema, half: int, count: int) -> "_Spare":
        shapes = {name: (count, *schema.fields[name].shape) for name in schema.lossy}
        pixels = {name: maps.zero_array(shape, np.uint8) for name, shape in shapes.items()}
        return cls(Tail(schema, half + (count + 1) // 2, room=None), pixels)


class Writer:
    """Each adding call is all or nothing: it checks its steps, runs the connectors and makes room,
    any of which may raise. It then stores them in pieces, each of which is all or nothing. If a
    piece fails that is not the first, the rest go to room that was set aside for that.

    Attributes:
        deferred: such a rest. It too enters the index when the store is next used.
        pending: the streams of single steps that wait in the tail, just before the cursor. They
            enter the index together, when the store is next used.
    """

    def __init__(
        self,
        access: Access,
        backend: Backend,
        state: State,
        values: Values,
        chain: Chain,
        limiter: Limiter | None,
        cache_bytes: int,
    ) -> None:
        self._access, self._faults, self._backend = access, access.faults, backend
        self._state, self._chain = state, chain
        self._budget = max(cache_bytes // 4, LEAST_TAIL_BYTES)
        self._sealer = sealer = Sealer(backend, state, access.faults, self._budget)
        self._compactor = Compactor(access, values, sealer, self._budget)
        self.committer = Committer(
            access, backend, state, sealer, self._compactor, values, chain, limiter
        )
        max_bytes = state.config.max_bytes
        self.blocks = Blocks(values, state, sealer, max_bytes) if max_bytes else None
        self.advice = Advice()
        self.pending: list[int] = []
        self.deferred: _Steps | None = None
        self._pending_priorities: dict[int, float] = {}  # By slot, for those that have one.
        self._streams = streams.Streams(state)
        self._observers = Observers(values, state, chain)
        self._encoder = Encoder(values, state, self._budget)
        self._tail: Tail | None = None  # None until the first step.
        # The next free slot, and where its half of the tail ends.
        self._cursor = self._half_end = 0
        self._crowd, self._last_wanted = Crowd(), 0
        self._taken = self._ragged_bytes = 0
        # The short path: pending steps may fill slots below `_stop`, and get `_id_at_zero + slot`.
        self._copier: StepCopier | None = None
        self._stop = self._id_at_zero = 0
        self._is_copying = False

    def add(self, step: Mapping[str, Any], stream: Any, priority: Any) -> int:
        """A step that plainly fits is copied to the tail, and nothing more.

        That is too short to afford a shield. Handlers run only around calls, so the step takes
        effect in lines that make none, and not if a handler has closed the path meanwhile.
        """
        with self._access.lock:
            owner = self._streams.numbers.get(stream) if type(stream) in (int, str) else None
            is_plain = priority is None or (isinstance(priority, float) and 0 <= priority < inf)
            copier, slot = self._copier, self._cursor
            is_open = slot < self._stop and self._faults.latest is None and not self._is_copying
            if copier is not None and owner is not None and is_plain and is_open:
                self._is_copying = True
                try:
                    is_copied = copier.copy(step, slot)
                finally:
                    self._is_copying = False
                if is_copied and self._copier is copier:
                    if priority is not None:
                        self._pending_priorities[slot] = priority
                    self._cursor, self._state.is_dirty = slot + 1, True
                    self.pending += (owner,)
                    return self._id_at_zero + slot
        with self._access.reading():
            step_id = int(self.extend(Given.one(step), stream, priority)[0])
            with suppress(MemoryError):
                self._open_short_path()
        return step_id

    def extend(self, given: Given, stream: Any, priority: Any) -> Array:
        with self._adding():
            name, count = checks.label("a stream", stream), common_length(given.columns)
            priorities = steps.checked_priorities(priority, count)
            if count == 0:
                return np.zeros(0, np.int64)
            arrival = self._connect(self._check(given))
            if self._chain.observers:
                self._show_endings(arrival, self._streams.known([name]).repeat(count))
            self._make_room(arrival, self._streams.known([name]))
            owners = np.full(count, self._streams.register(name), np.int32)
            return self._append(arrival, _Steps(owners, _or_nothing(priorities)))

    def add_batch(self, given: Given, options: RowOptions, width: int | None = None) -> Array:
        """With `width`, the rows are those of several moments, of that many streams each."""
        with self._adding():
            count = common_length(given.columns)
            names, offered, priorities, autoreset, final_obs = options.checked(
                count, width or count
            )
            ids = np.full(count, -1, np.int64)
            if count == 0:
                return ids
            arrival, known, left = self._check(given), self._streams.known(names), _NO_STREAMS
            if autoreset == "next_step":
                resets, is_left = self._streams.find_resets(arrival, known, offered)
                offered, left = offered & ~resets, np.flatnonzero(is_left)
            rows = np.flatnonzero(offered)
            arrival = arrival.with_final_obs(final_obs, rows, is_due=autoreset == "same_step")
            if not len(rows):
                self._streams.note_resets(known[left])
                return ids
            self._crowd.size = max(self._crowd.size, width or len(rows))
            priorities = _NO_PRIORITIES if priorities is None else priorities[rows]
            unmanaged = autoreset is None and final_obs is None
            picks = _Steps(
                rows % width if width else rows, priorities, False, False, left, unmanaged
            )
            ids[rows] = self._add_rows(arrival.take(rows), names, picks)
            return ids

    def add_rollout(self, rollout: Any, options: RowOptions) -> Array:
        given, options, shape = rollouts.flatten(rollout, options)
        return self.add_batch(given, options, shape[1]).reshape(shape)

    def add_rows(
        self, given: Given, names: Sequence[Name], which: Array, priorities: Array | None
    ) -> Array:
        """Single adds, all together. `which` picks each one's name, and NaN is no priority."""
        with self._adding():
            return self._add_rows(self._check(given), names, _Steps(which, _or_nothing(priorities)))

    def add_episode(self, given: Given, stream: Any, metadata: Any) -> int:
        with self._adding() as state:
            name, count = checks.label("a stream", stream), common_length(given.columns)
            metadata, (rule, capacity) = checks.json_value("metadata", metadata), state.keeping
            if count == 0:
                raise UsageError("an episode needs at least one step")
            if rule == r.EPISODE_RESERVOIR and count > capacity:
                raise UsageError(
                    f"an episode of {count} steps cannot be kept within capacity {capacity}"
                )
            arrival = self._connect(self._check(given))
            ending = streams.only_ending(arrival)
            episode_id = int(state.index.counters[r.NEXT_EPISODE])
            if self._chain.observers:
                self._observers.show_open_episode(self._streams.numbers.get(name, -1))
                self._observers.show_episode(
                    arrival, list(range(count)), episode_id, ending, metadata
                )
            self._make_room(arrival, np.zeros(0, np.int32))
            owners = np.full(count, self._streams.register(name), np.int32)
            self._append(arrival, _Steps(owners, cuts_before=True, cuts_after=True))
            self._crowd.endings += 1
            episodes = state.index.episodes
            if not self.deferred and not episodes.column("live", episodes.count - 1):
                return -1
            if metadata is not None:
                state.episode_metadata[str(episode_id)] = metadata
            return episode_id

    def end_episode(self, stream: Name, metadata: Any) -> None:
        with self._adding():
            name = checks.label("a stream", stream)
            metadata, owner = (
                checks.json_value("metadata", metadata),
                self._streams.numbers.get(name),
            )
            if owner is not None:
                self._observers.show_open_episode(owner, metadata)
                if metadata is not None:
                    self.advice.note_replacing(*self._streams.ended_metadata(owner), metadata)
                self._streams.end_by_hand(owner, metadata)
                interruptions.mark_cut(self._state)
            elif metadata is not None:
                raise UsageError(f"stream {name!r} has no episode to take the metadata")

    def discard_episode(self, stream: Name) -> None:
        with self._adding():
            owner = self._streams.numbers.get(checks.label("a stream", stream))
            if owner is not None:
                self._streams.discard(owner)

    def open_streams(self) -> list[Name]:
        with self._access.reading():
            return self._streams.open_names()

    @reporting_memory
    def enter_pending(self) -> None:
        """If this fails, the steps go on waiting."""
        with self._faults.shield:
            waiting = self.deferred or _Steps(np.array(self.pending, np.int32))
            first = self._cursor - len(waiting.owners)
            if given := self._pending_priorities:
                waiting = waiting._replace(priorities=np.full(len(waiting.owners), np.nan))
                waiting.priorities[np.array(list(given)) - first] = list(given.values())
            self._enter(waiting, first, np.empty(len(waiting.owners), np.int64))
            self.pending, self._pending_priorities, self.deferred = [], {}, None

    def compact(self) -> None:
        self._access.refuse_inside_a_call("compact the store")
        self.committer.commit()
        with self._access.changing() as state:
            self._sealer.seal_all()
            self._streams.forget_idle(lazily=False)
            state.drop_dead(lazily=False)
            with suppress(CorruptionError):
                state.prune_texts()
        self._compactor.compact(self.committer.commit)
        self.committer.commit(Kind.SNAPSHOT)

    def leave_short_path(self) -> None:
        """Called when the schema, the connectors or the store's being open changes."""
        self._copier = None

    def seal(self) -> None:
        self._sealer.seal_all()

    def amend(self, ids: Array, flags: Mapping[str, bool]) -> None:
        """Give some steps, in order, other flags. The caller must be `committer.alone`."""
        self._sealer.seal_all()
        self._compactor.amend(ids, flags)

    def change_schema(self, schema: Schema, mutable: dict[str, Table]) -> None:
        """Every step must be sealed. Readers load the store anew, as the session changes."""
        state, before, tail = self._state, self._state.require_schema(), Tail(schema, 0)
        if list(map(schema.home, schema.successors)) != list(map(before.home, before.successors)):
            # No later `obs` can be compared with the last `next_obs`.
            state.index.cut(state.index.open_streams())
        state.index.adopt_mutable(mutable)
        state.schema, state.tail, self._last_wanted = schema, tail, 0
        state.session, state.edits = secrets.token_hex(8), state.edits + 1
        state.index.layout += 1  # So that nothing is remembered about the old fields.
        self.leave_short_path()

    def finish(self) -> None:
        """Seal and commit everything, for `close`."""
        with self._access.reading() as state:
            self._faults.raise_fatal()
            try:
                self._sealer.seal_all()
            except StorageError:
                self.committer.commit()  # The steps may still fit as a delta, which may free room.
                with self.committer.after_last_commit():
                    self._sealer.seal_all()
            if self._tail is not None:
                state.ids_open, state.recording_from, state.is_dirty = False, None, True
            self.committer.finish()

    def stop(self) -> None:
        self._sealer.wait()
        self.committer.wait()
        self._encoder.stop()
        self.leave_short_path()

    @contextmanager
    def _adding(self) -> Iterator[State]:
        with self._access.changing() as state:
            if self._chain.is_running or self._is_copying:
                who = "a signal handler" if self._is_copying else "a connector"
                raise UsageError(f"{who} cannot add to the buffer in the middle of another add")
            self._faults.raise_latest()
            if self.blocks and self.blocks.has_evicted:
                self.committer.commit()  # It deletes the files. Between calls, it holds no half.
                self.blocks.has_evicted = False
            self._streams.forget_idle(lazily=True)
            with self._chain.adding():
                yield state

    def _close_block(self, blocks: Blocks) -> None:
        self._stop = 0
        blocks.close()
        self._cursor = self._half_end  # The next block has a half of the tail to itself.

    def _add_rows(self, arrival: Arrival, names: Sequence[Name], picks: _Steps) -> Array:
        """The streams in `picks` are indices into `names`."""
        which = picks.owners
        arrival, owners = self._connect(arrival), self._streams.known(names)[which]
        if self._chain.observers:
            self._show_endings(arrival, np.where(owners < 0, -1 - which, owners))
        self._make_room(arrival, owners)
        for new in np.flatnonzero(owners < 0).tolist():
            owners[new] = self._streams.register(names[which[new]])
        resets = self._streams.known(names)[picks.resets] if len(picks.resets) else _NO_STREAMS
        return self._append(arrival, picks._replace(owners=owners, resets=resets))

    def _check(self, given: Given) -> Arrival:
        schema, config = self._state.schema, self._state.config
        return given.cast(schema, config.declared, config.compression, bool(self._chain.on_add))

    def _connect(self, arrival: Arrival) -> Arrival:
        """What the connectors make of some steps."""
        chain, config = self._chain, self._state.config
        if not chain.on_add:
            return arrival
        batch = as_batch(Batch, arrival.schema, arrival.as_pixels())
        batch.arriving = True
        with chain.running():
            given = Given.many(run_connectors(chain.on_add, batch))
        result = given.cast(self._state.schema, config.declared, config.compression)
        if result.size != arrival.size:
            raise UsageError(f"the connectors turned {arrival.size} steps into {result.size}")
        return result.with_jpegs_of(arrival)

    def _show_endings(self, arrival: Arrival, owners: Array) -> None:
        if self._tail is None and self._state.schema:  # After a crash, this changes the next id.
            self._begin(arrival.schema)
        self._observers.show_endings(arrival, owners)

    def _make_room(self, arrival: Arrival, owners: Array) -> None:
        """Do now the reading and writing that these steps are foreseen to wait for."""
        state = self._state
        self._access.require_open()  # A connector may have closed it.
        if min(len(state.index) + arrival.size, state.keeping.capacity) >= r.MAX_POSITIONS:
            raise UsageError(
                f"a store holds fewer than {r.MAX_POSITIONS} steps; use several with open_many"
            )
        if self._tail is None:
            self._begin(arrival.schema)
        if state.tail and not state.tail.half:  # The fields have changed.
            self._sealer.replace_tail(self._usual_half(arrival.schema))
        if self.blocks and self.blocks.is_full:
            self._close_block(self.blocks)
        self._sealer.end_overflow()
        self._lengthen_tail()
        if self._tail is not state.tail:
            self._use_tail()
        if arrival.size > self._half_end - self._cursor or self._is_over_budget():
            self._sealer.finish()
            if state.index.next_id - self.committer.durable_next_id > r.EPOCH // 2:
                self.committer.commit()
        state.index.prepare(
            state.keeping, arrival.size + _MOST_PENDING * (state.keeping.rule == r.FIFO)
        )
        if arrival.schema.lossy:
            self._encoder.recall(owners)

    def _lengthen_tail(self) -> None:
        """A seal ends every stream's run, so many streams need a long tail to keep runs long."""
        state, tail, wanted = self._state, self._state.tail, self._crowd.size * RUN_STEPS
        if tail and wanted >= 2 * max(tail.half, self._last_wanted):
            schema = state.require_schema()
            most = longest_half(schema, state.catalog.segment_rows), state.keeping.capacity // 2
            half = min(wanted, *most, SPILL_FACTOR * self._budget // slot_bytes(schema))
            if half >= 2 * tail.half:
                self._sealer.seal_all()
                self._sealer.replace_tail(half)
            self._last_wanted = wanted

    def _is_over_budget(self) -> bool:
        """Whether this half of the tail is full of values whose size was not known ahead."""
        return self._ragged_bytes + self._encoder.stored_bytes >= self._budget

    def _begin(self, schema: Schema) -> None:
        """Before the first step: size the tail, and make it durable that ids are being given."""
        state = self._state
        for field in schema.fields.values():
            require_codec(field)
        if is_new := schema is not state.schema:
            headers.require_room(state, schema)
        self._sealer.seal_all()
        if not state.catalog.segment_rows:
            stored = held_bytes([schema.fields[name] for name in schema.stored])
            rows = plan_segment_rows(stored, max(self._budget // slot_bytes(schema), 1))
            most = self.blocks.most_rows(schema) if self.blocks else rows
            state.use_segment_rows(min(rows, most))
        state.adopt_schema(schema)
        state.config = replace(state.config, declared={})
        self._sealer.replace_tail(self._usual_half(schema))
        epoch, count = divmod(state.index.next_id, r.EPOCH)
        added = state.index.counters[r.ADDED] % r.EPOCH
        if state.ids_open or count != added:
            state.index.counters[r.NEXT_ID] = (epoch + 2) * r.EPOCH + added
        state.ids_open = state.is_dirty = True
        state.note_birth()
        state.recording_from = state.index.next_id
        self._backend.keep_reserve(OPEN_RESERVE)
        self.committer.commit()
        self._use_tail()
        self.advice.note_fields(schema)
        if is_new:  # Only then can a codec still be chosen.
            self.advice.note_cameras(schema, state.metadata.get("fps"))

    def _usual_half(self, schema: Schema) -> int:
        """An eighth of a segment is left for the rows that end runs."""
        most = self._budget // slot_bytes(schema), self._state.catalog.segment_rows * 7 // 8
        half = max(min(most), 1)
        return self.blocks.begin(half) if self.blocks else half

    def _use_tail(self) -> None:
        assert self._state.tail is not None
        self._tail, self._copier = self._state.tail, None
        self._cursor, self._half_end, self._ragged_bytes = 0, self._tail.half, 0

    def _append(self, arrival: Arrival, steps: _Steps) -> Array:
        """Store steps and return their ids. Waits when sealing has fallen behind."""
        total, sizes, spare = arrival.size, _running_sizes(arrival), None
        ids, done = self._state.index.next_id + np.arange(total), 0
        while done < total:
            try:
                count = self._next_piece(total - done, None if sizes is None else sizes[done:])
                if count < total and spare is None:
                    spare = _Spare.reserve(arrival.schema, self._require_tail().half, total)
                self._copy(arrival, done, count, {})
                self._enter(steps.part(done, done + count), self._cursor, ids[done : done + count])
            except Exception:
                if not done or spare is None:
                    raise
                self._defer(arrival, steps.part(done, total), spare, ids[done:])
                break
            if sizes is not None:
                self._note_varying(int(sizes[done + count] - sizes[done]))
            done += count
        if self.blocks and not self.deferred and self.blocks.is_full:
            with suppress(Exception):  # The next call meets the failure.
                self._close_block(self.blocks)
        return ids

    def _next_piece(self, waiting: int, sizes: Array | None) -> int:
        """Make room for some of the waiting steps, and say for how many."""
        blocks, schema = self.blocks, self._state.require_schema()
        if blocks and blocks.is_full:
            self._close_block(blocks)
        if self._cursor == self._half_end or self._is_over_budget():
            self._turn_over()
        count = min(waiting, self._half_end - self._cursor)
        if blocks:
            count = min(count, blocks.room(sizes))
        if sizes is not None:
            limit = sizes[0] + self._budget - self._ragged_bytes
            count = min(count, int(np.searchsorted(sizes, limit)))
        return min(count, self._encoder.most_steps(schema)) if schema.lossy else count

    def _copy(self, arrival: Arrival, start: int, count: int, pixels: dict[str, Array]) -> None:
        """Put some of a call's values in the slots from the cursor on."""
        slots = slice(self._cursor, self._cursor + count)
        for name, column in self._columns().items():
            column[slots] = arrival.columns[name][start : start + count]
            if name in arrival.schema.lossy:
                copy_pixels(column[slots], pixels.get(name))

    def _note_varying(self, size: int) -> None:
        self._ragged_bytes += size
        if self.blocks:
            self.blocks.note_varying(size)

    def _defer(self, arrival: Arrival, rest: _Steps, spare: _Spare, ids: Array) -> None:
        """The call has stored some steps, and so must keep them all. The next meets the failure."""
        count, self._cursor = len(rest.owners), 2 * self._require_tail().half
        self._sealer.overflow(spare.tail)
        self._tail, self._copier, self._stop = spare.tail, None, 0
        self._copy(arrival, arrival.size - count, count, spare.pixels)
        self._cursor = self._half_end = self._cursor + count
        self.deferred, self._state.is_dirty = rest, True
        if self._state.keeping.rule != r.FIFO:  # Only the index can tell which steps get ids.
            try:
                self._enter(rest, self._cursor - count, ids)
            except Exception as error:
                error.add_note("The buffer has kept this call's steps, so do not add them again.")
                raise
            self.deferred = None

    def _turn_over(self) -> None:
        """Start sealing the full half of the tail, and go on in the other."""
        tail, self._stop = self._require_tail(), 0
        self._sealer.finish()
        self.committer.discard_uncommitted()
        self._state.drop_dead()
        self.committer.keep_up()
        tail.reuse(start := self._half_end % (2 * tail.half))
        self._crowd.count()
        self._sealer.start()
        self._cursor, self._half_end = start, start + tail.half
        self._ragged_bytes = self._encoder.stored_bytes = 0

    def _enter(self, steps: _Steps, first: int, ids: Array) -> None:
        """Enter the slots from `first` on in the index, all or none, and move the cursor past."""
        state, stop = self._state, first + len(ids)
        columns = {name: column[first:stop] for name, column in self._columns().items()}
        schema, owners = state.require_schema(), steps.owners
        events, *digests = streams.endings_and_digests(schema, columns, len(ids))
        if steps.cuts_before:
            events[0] |= r.CUT_BEFORE
        if steps.cuts_after:
            events[-1] |= r.CUT_AFTER
        offer = Offer(owners, events, digests[0], digests[1], steps.priorities, ids)
        state.index.place(state.keeping, offer, first, state.coded(columns))
        self._cursor, state.is_dirty = stop, True
        if len(steps.resets):
            self._streams.note_resets(steps.resets)
        if schema.lossy:
            self._encoder.take(columns, owners, events, ids)
        with suppress(MemoryError):
            self.advice.watch(events, steps.unmanaged)
        if state.left_open and (events & (r.CUTS_PREVIOUS | r.CUT_BEFORE)).any():
            with suppress(MemoryError, StorageError):  # The next commit would see to it.
                interruptions.mark_cut(state)
        self._crowd.watch(owners, events)
        self._taken += len(owners)
        self._id_at_zero = state.index.next_id - stop
        # Few steps wait at first, so that advice comes early.
        self._stop = min(stop + min(self._taken // 4 + 4, _MOST_PENDING), self._half_end)
        if self.blocks:  # The general path takes a block's last step, and commits evictions.
            room = 0 if self.blocks.has_evicted else self.blocks.room(None)
            self._stop = min(self._stop, stop + room - 1)

    def _require_tail(self) -> Tail:
        assert self._tail is not None
        return self._tail

    def _columns(self) -> dict[str, Array]:
        return self._require_tail().columns

    def _open_short_path(self) -> None:
        """Only under FIFO is a step's id known before the index has seen it."""
        schema, chain = self._state.require_schema(), self._chain
        is_simple = self._state.keeping.rule == r.FIFO and not (chain.on_add or chain.observers)
        if self._copier is None and is_simple and StepCopier.suits(schema):
            self._copier = StepCopier(schema, self._columns())


def _or_nothing(priorities: Array | None) -> Array:
    return _NO_PRIORITIES if priorities is None else priorities


def _running_sizes(arrival: Arrival) -> Array | None:
    """The bytes of ragged and text values before each step, and after the last."""
    names = [name for name, field in arrival.schema.fields.items() if varies(field)]
    if not names:
        return None
    sizes = np.sum([list(map(value_size, arrival.columns[name])) for name in names], axis=0)
    return np.concatenate([[0], np.cumsum(sizes)])
