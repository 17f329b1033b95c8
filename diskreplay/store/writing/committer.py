"""Making the state durable, and then deleting what it no longer needs."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from diskreplay.backends.backend import Backend, SyncFailed
from diskreplay.base import checks
from diskreplay.errors import (
    CorruptionError,
    LockedError,
    StorageError,
    UsageError,
    reporting_memory,
)
from diskreplay.index.records import DELETED, EVICTED
from diskreplay.storage import commit
from diskreplay.storage.commit import Blob
from diskreplay.storage.log import MAX_CHAIN, Log
from diskreplay.storage.pages import file_key
from diskreplay.storage.tail import Tail
from diskreplay.store import checkpoints, interruptions, zarr_metadata
from diskreplay.store.access import Access
from diskreplay.store.connectors import Chain
from diskreplay.store.state import State, commit_weight
from diskreplay.store.values import Values
from diskreplay.store.writing import pager
from diskreplay.store.writing.compactor import Compactor
from diskreplay.store.writing.limiter import Limiter
from diskreplay.store.writing.sealer import Sealer

OPEN_RESERVE = 2**20
CLOSED_RESERVE = 2**15
# Deltas are folded into a snapshot once they outweigh one by this factor, plus these bytes.
FOLD_WHILE_OPEN = 1.6, 2**20
FOLD_AT_CLOSE = 1.2, 2**15

_SHORTEST_INTERVAL = 0.01
_TIMER_PATIENCE = 0.5
_PAGING_SETBACKS = StorageError, LockedError, CorruptionError, MemoryError


class Kind(Enum):
    """Which commit to make."""

    LIGHTER = auto()  # A delta, unless it is time to fold.
    LAST = auto()  # The same, but folding sooner.
    SNAPSHOT = auto()  # Made even if nothing has changed.
    DELTA = auto()


class _Newest(Enum):
    """What the state's marks of change know about the newest commit."""

    CONFIRMED = auto()
    UNCONFIRMED = auto()  # It is durable, and they are yet to be told.
    UNKNOWN = auto()  # It reported failure and landed anyway, so the next must be a snapshot.


class _Edit(NamedTuple):
    """A last change to the state, given the commit's number and base, and a way to undo it."""

    apply: Callable[[int, int], None]
    undo: Callable[[], None]


class _Capture(NamedTuple):
    header: dict[str, Any]
    blobs: dict[str, Blob]
    next_id: int
    unneeded: list[int]  # Commits.
    contents: object


class _Landed(Exception):
    """A commit that reported failure was made after all, and has the number that we wanted."""


class Committer:
    """The state is copied under the store's lock, and written while other calls go on.

    Attributes:
        durable_next_id: the `next_id` of the newest commit.
    """

    def __init__(
        self,
        access: Access,
        backend: Backend,
        state: State,
        sealer: Sealer,
        compactor: Compactor,
        values: Values,
        chain: Chain,
        limiter: Limiter | None,
    ) -> None:
        self._access, self._state, self._sealer, self._compactor = access, state, sealer, compactor
        self._backend, self._log, self._faults = backend, Log(backend), access.faults
        self._values, self._chain, self._limiter = values, chain, limiter
        self._pager = pager.Pager(backend, state, access.reading)
        self._writing = threading.Lock()  # Taken after the store's lock, never before it.
        self._closing = threading.Event()
        self._timer: threading.Thread | None = None
        self._newest = _Newest.CONFIRMED
        self._in_doubt: set[str] = set()  # The digests of commits that reported failure.
        # The commits that may have to go once a snapshot follows them.
        self._suspects = set(range(max(state.base, state.number - MAX_CHAIN), state.number + 1))
        self._has_unpinned = True  # Whether a checkpoint may have gone since the last capture.
        self._doomed: list[str] = []
        self._doomed_files: list[str] = []
        self._first_uncaptured = state.catalog.next_shard.get("", 0)
        self._first_uncaptured_file = state.next_file
        self._zarr_is_stale, self._is_chain_paged = False, state.index.is_paged
        self._contents = _contents(state)
        self._tail_step_bytes = self._ledger_bytes = 0
        self._session = state.session  # A new one, with other fields, begins with a snapshot.
        self.durable_next_id = state.index.next_id

    def flush_regularly(self, seconds: float) -> None:
        def run() -> None:
            while not self._closing.wait(max(seconds, _SHORTEST_INTERVAL)):
                try:
                    if self._state.is_dirty and not self._faults.fatal:
                        self.flush()
                except Exception as error:
                    self._faults.note(error)

        self._timer = threading.Thread(target=run, name="diskreplay-flush", daemon=True)
        self._timer.start()

    @reporting_memory
    def flush(self) -> None:
        """Commit first: on a full disk, that is what frees the room to compact."""
        with self._faults.shield:
            self._faults.raise_fatal()
            had_changes = self._state.is_dirty
            self.commit()
            self._faults.latest = self._faults.fatal  # What a failure left unsaved is now saved.
            if had_changes and self._compactor.tidy():
                with suppress(StorageError):
                    self.commit()

    def checkpoint(self, name: str, metadata: Any) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 200:
            raise UsageError(f"a checkpoint's name is text of 1 to 200 characters, not {name!r}")
        metadata = checks.json_value("metadata", {} if metadata is None else metadata)
        with self._faults.shield:
            self._write_pages(Kind.LIGHTER)  # Before we hold the lock throughout.
        with self._access.reading() as state:
            replaced = state.checkpoints.get(name)

            def enter(number: int, base: int) -> None:
                state.set_checkpoint(
                    name, checkpoints.checkpoint_entry(state, number, base, metadata)
                )
                self._suspects.update(checkpoints.chain_of(replaced) if replaced else ())

            # The old entry pins its segments and pages until the new one is durable.
            with self._acknowledging():
                self.commit(edit=_Edit(enter, lambda: state.set_checkpoint(name, replaced)))
            if replaced and (
                checkpoints.unneeded_segments(state)
                or checkpoints.unneeded_files(state, state.retired)
            ):
                state.is_dirty = self._has_unpinned = True
                self.commit()

    def delete_checkpoint(self, name: str) -> None:
        with self._faults.shield:
            with self._access.changing() as state:
                self._faults.raise_fatal()
                entry = state.checkpoints[checkpoints.known_checkpoint(state.checkpoints, name)]
                state.set_checkpoint(name, None)
                self.wait()  # A commit that is being written reads these.
                self._suspects.update(checkpoints.chain_of(entry))
                self._has_unpinned = True
            self.flush()

    @reporting_memory
    def commit(self, kind: Kind = Kind.LIGHTER, edit: _Edit | None = None) -> None:
        """Commit, if anything changed. With an `edit`, the caller holds the store's lock."""
        with self._faults.shield:
            self._sealer.wait()
            if edit is None:
                self._write_pages(kind)
            try:
                self._commit_once_in_step(kind, edit)
            except StorageError as error:
                if kind is Kind.SNAPSHOT or not self._can_use_reserve(error):
                    raise
                try:  # On a full disk, skip any fold and let a delta have the reserve.
                    self._backend.keep_reserve(0)
                    self._commit_once_in_step(Kind.DELTA, edit)
                finally:
                    self._backend.keep_reserve(OPEN_RESERVE)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Stop the timer, and be `alone`."""
        self._closing.set()
        if self._timer and self._timer is not threading.current_thread():
            # It may be waiting for a lock that our caller holds. Then it will find us closed.
            self._timer.join(_TIMER_PATIENCE)
        with self.alone():
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the store's lock, with no compaction under way."""
        with self._compactor.alone(), self._access.lock:
            yield

    def finish(self) -> None:
        """Make the last commit, once every step is sealed, and write what plain zarr needs."""
        state = self._state
        if state.is_dirty and state.schema:
            state.tail = Tail(state.schema, 0)
            self._compactor.tidy()
        self.commit(Kind.LAST)
        self._backend.keep_reserve(CLOSED_RESERVE)
        with self.after_last_commit():
            zarr_metadata.write(self._backend, state)

    @staticmethod
    @contextmanager
    def after_last_commit() -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            error.add_note("Every step is committed, but plain zarr cannot read the store yet.")
            raise

    def discard(self) -> None:
        """Delete all that was written since the last commit."""
        self.wait()
        self._sealer.finish(retry=False)
        if not self._faults.fatal:
            self.discard_uncommitted(live_too=True)
            with suppress(StorageError):
                fresh = range(self._first_uncaptured_file, self._state.next_file)
                self._backend.delete(map(file_key, fresh))
            self._backend.keep_reserve(CLOSED_RESERVE)

    def wait(self) -> None:
        self._pager.wait()
        with self._writing:
            pass

    def keep_up(self) -> None:
        """Page the index as the tail turns over. What fails is left to a commit."""
        try:
            self._pager.keep_up()
        except _PAGING_SETBACKS as error:
            self._faults.note(error, pending=False)

    def discard_uncommitted(self, live_too: bool = False) -> None:
        """Delete the segments and page files that died before any commit listed them."""
        state = self._state
        numbers = state.catalog.segments if live_too else checkpoints.unneeded_segments(state)
        fresh = [number for number in numbers if number >= self._first_uncaptured]
        with suppress(StorageError):
            self._backend.delete(self._unlist(fresh))
            released, first = state.shelf.released, self._first_uncaptured_file
            self._backend.delete([file.key for file in released if file.number >= first])
            released[:] = [file for file in released if file.number < first]

    def collect_commits(self) -> None:
        """Delete any that a killed writer, or a rewind, has left."""
        state = self._state
        self._log.delete(checkpoints.unneeded_commits(state, self._log.numbers(), state.base))

    @contextmanager
    def _acknowledging(self) -> Iterator[None]:
        """Removing the spent steps cannot be undone, and no other commit may make it last."""
        self._faults.raise_fatal()
        with self._access.changing() as state:
            had_uses = state.recent_uses.acknowledge()
        try:
            yield
        except BaseException as error:
            if had_uses:
                failure = StorageError(f"a checkpoint failed to acknowledge some uses ({error})")
                self._faults.note(failure, fatal=True)
            raise

    def _write_pages(self, kind: Kind) -> None:
        """What cannot be written, as on a full disk, stays loose, and the commit holds it."""
        if (self._state.is_dirty or kind is not Kind.LIGHTER) and not self._faults.fatal:
            try:
                is_settling = kind in (Kind.LAST, Kind.SNAPSHOT)
                self._pager.write_due(pager.AT_CLOSE if is_settling else pager.WHILE_OPEN)
            except _PAGING_SETBACKS as error:
                self._faults.note(error, pending=False)

    def _can_use_reserve(self, error: StorageError) -> bool:
        state = self._state
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        has_chain = state.number >= 0 and state.number - state.base < MAX_CHAIN
        return is_full and has_chain and not isinstance(error, SyncFailed)

    def _commit_once_in_step(self, kind: Kind, edit: _Edit | None) -> None:
        try:
            self._commit(kind, edit)
        except _Landed:
            self._commit(Kind.SNAPSHOT, edit)

    def _commit(self, kind: Kind, edit: _Edit | None) -> None:
        with ExitStack() as until_written:
            with self._between_seals():
                until_written.enter_context(self._writing)
                with self._undone_on_failure(edit):
                    captured = self._capture(kind, edit)
            if captured:
                with self._undone_on_failure(edit):
                    self._publish(captured)
                self._collect(captured)

    @contextmanager
    def _between_seals(self) -> Iterator[None]:
        """A capture needs the running seal, and to wait for it under the lock stops every add.

        One may have begun while we waited for the lock. We give way only once, as a fast writer
        always has one running."""
        with self._access.reading():
            if not self._sealer.is_running:
                yield
                return
        self._sealer.wait()
        with self._access.reading():
            yield

    @contextmanager
    def _undone_on_failure(self, edit: _Edit | None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._state.is_dirty = True
            if edit:
                edit.undo()
            if isinstance(error, Exception):
                self._faults.note(error, pending=False)
            raise

    def _capture(self, kind: Kind, edit: _Edit | None) -> _Capture | None:
        state = self._state
        if state.index.is_torn:
            self._faults.note(StorageError("a change to the index was cut short"), fatal=True)
        self._faults.raise_fatal()
        if self._newest is _Newest.UNCONFIRMED:
            state.confirm()
            self._newest = _Newest.CONFIRMED
        self._sealer.end_overflow()
        self._sealer.finish(retry=False)
        self._faults.raise_fatal()
        with suppress(CorruptionError):  # A commit must go on beside a damaged page.
            interruptions.mark_cut(state)
        has_new_states = self._chain.save(state.connectors) | state.views.update()
        if not (state.is_dirty or has_new_states or edit or kind is Kind.SNAPSHOT):
            return None
        self._doomed += self._unlist(checkpoints.unneeded_segments(state))
        state.pace = self._limiter.pace(state) if self._limiter else None
        state.drop_dead()
        state.store_masses()
        self._doomed_files += checkpoints.retire_files(state, review=self._has_unpinned)
        self._has_unpinned = False
        whole = self._newest is _Newest.UNKNOWN or state.session != self._session
        whole = whole or self._should_fold(kind)
        if edit:
            edit.apply(state.number + 1, state.number + 1 if whole else state.base)
        state.is_dirty = False
        self._first_uncaptured = state.catalog.next_shard.get("", 0)
        self._first_uncaptured_file = state.next_file
        header, blobs = state.capture(whole, self.durable_next_id)
        unneeded = checkpoints.unneeded_commits(state, self._suspects, header["base"])
        return _Capture(header, blobs, state.index.next_id, unneeded, _contents(state))

    def _should_fold(self, kind: Kind) -> bool:
        if kind in (Kind.SNAPSHOT, Kind.DELTA):
            return kind is Kind.SNAPSHOT
        state = self._state
        factor, allowance = FOLD_AT_CLOSE if kind is Kind.LAST else FOLD_WHILE_OPEN
        snapshot = sum(table.snapshot_cost for table in state.index.tables())
        snapshot += self._ledger_bytes + self._tail_step_bytes * len(state.tail_positions())
        too_long = state.number - state.base >= MAX_CHAIN * 3 // 4
        is_newly_paged = state.index.is_paged and not self._is_chain_paged
        return too_long or is_newly_paged or state.weight > factor * snapshot + allowance

    def _publish(self, captured: _Capture) -> None:
        state, header = self._state, captured.header
        parts, digest, sizes = commit.encode(header, captured.blobs)
        try:
            self._log.publish(header["number"], parts)
        except LockedError:
            self._adopt_if_ours(header["number"])
            raise
        except BaseException:
            self._in_doubt.add(digest)
            raise
        self._in_doubt, self._newest = set(), _Newest.UNCONFIRMED
        is_snapshot = header["base"] == header["number"]
        state.weight = (0 if is_snapshot else state.weight) + commit_weight(sizes, is_snapshot)
        state.number, state.base, state.digest = header["number"], header["base"], digest
        self._suspects.add(state.number)
        self.durable_next_id, self._session = captured.next_id, header["session"]
        if "tail/slots" in sizes:
            stored = sum(size[0] for name, size in sizes.items() if name.startswith("tail/"))
            self._tail_step_bytes = stored * 8 // sizes["tail/slots"][1] + 1
        if is_snapshot:
            self._is_chain_paged = bool(header["index"]["paged"])
            self._ledger_bytes = sum(
                v[0] for name, v in sizes.items() if name.startswith("ledger/")
            )

    def _adopt_if_ours(self, number: int) -> None:
        with suppress(CorruptionError):
            found = self._log.header(number) if self._in_doubt else None
            if found and found.digest in self._in_doubt:
                state = self._state
                state.number, state.base, state.digest = number, found.header["base"], found.digest
                self._suspects.add(number)
                self._in_doubt, self._newest = set(), _Newest.UNKNOWN
                raise _Landed

    def _collect(self, captured: _Capture) -> None:
        """What cannot be deleted now is tried again after the next commit."""
        with suppress(StorageError):
            if not self._zarr_is_stale and (self._doomed or captured.contents != self._contents):
                zarr_metadata.mark_stale(self._backend)
                self._zarr_is_stale = True
            self._backend.delete([*self._doomed, *self._doomed_files])
            self._doomed, self._doomed_files = [], []
            self._log.delete(captured.unneeded)
            self._suspects = {number for number in self._suspects if number >= self._state.base}

    def _unlist(self, numbers: list[int]) -> list[str]:
        """Take segments out of the catalog, and return their objects' keys."""
        catalog, keys = self._state.catalog, []
        for number in numbers:
            keys += catalog.keys_of(catalog.segments[number])
        for number in numbers:
            catalog.remove(number)
        if numbers:
            self._values.release_unlisted()
        return keys


def _contents(state: State) -> object:
    """Changes once plain zarr would show a step or a value that the store no longer has."""
    return int(state.index.counters[EVICTED]), int(state.index.counters[DELETED]), state.edits
