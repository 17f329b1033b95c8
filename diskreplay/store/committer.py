"""Making the state durable, and then deleting what it no longer needs."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from diskreplay.backends.backend import SyncFailed
from diskreplay.errors import CorruptionError, LockedError, StorageError
from diskreplay.storage import commit
from diskreplay.storage.commit import Blob
from diskreplay.storage.log import MAX_CHAIN
from diskreplay.store import checkpoints, zarr_metadata
from diskreplay.store.faults import Faults
from diskreplay.store.sealer import Sealer
from diskreplay.store.state import commit_weight
from diskreplay.store.store import Store

OPEN_RESERVE = 2**20
CLOSED_RESERVE = 2**15
# A chain is folded once it outweighs a new snapshot by this factor, plus these bytes.
FOLD_WHILE_OPEN = 1.6, 2**20
FOLD_AT_CLOSE = 1.2, 2**15

Fold = tuple[float, int]
# A last change to the state, given the commit's number and base, and a way to undo it.
Edit = tuple[Callable[[int, int], None], Callable[[], None]]


class _Landed(Exception):
    """A commit that reported failure was made after all, and has the number that we wanted."""


class _Capture(NamedTuple):
    header: dict[str, Any]
    blobs: dict[str, Blob]
    next_id: int
    chains: list[range]


class Committer:
    """The state is copied under the store's lock, and written while other calls go on.

    Attributes:
        durable_next_id: the `next_id` of the newest commit.
    """

    def __init__(self, store: Store, sealer: Sealer, faults: Faults) -> None:
        self._store = store
        self._sealer = sealer
        self._faults = faults
        self._writing = threading.Lock()  # Taken after the store's lock, never before it.
        self._unconfirmed = self._must_fold = False
        self._is_owed = False  # The last capture is not durable.
        self._in_doubt: set[str] = set()  # The digests of commits that reported failure.
        self._on_disk = set(store.log.numbers())
        self._doomed: list[str] = []
        self._first_uncaptured = store.state.catalog.next_shard.get("", 0)
        self._derived_is_stale = False
        self._tail_step_bytes = self._ledger_bytes = 0
        self.durable_next_id = store.state.index.next_id

    def commit(
        self, snapshot: bool = False, fold: Fold | None = None, edit: Edit | None = None
    ) -> None:
        """Commit, if anything changed. With an `edit`, the caller holds the store's lock."""
        with self._faults.shield:
            self._sealer.wait()
            try:
                self._commit_once_in_step(snapshot or None, fold or FOLD_WHILE_OPEN, edit)
            except StorageError as error:
                if snapshot or not self._can_use_reserve(error):
                    raise
                try:  # On a full disk, skip any fold and let a delta have the reserve.
                    self._store.backend.keep_reserve(0)
                    self._commit_once_in_step(False, FOLD_WHILE_OPEN, edit)
                finally:
                    self._store.backend.keep_reserve(OPEN_RESERVE)

    def wait(self) -> None:
        with self._writing:
            pass

    def discard_uncommitted(self, live_too: bool = False) -> None:
        """Delete the segments that died before any commit listed them."""
        state = self._store.state
        numbers = (
            state.catalog.segments.keys() if live_too else checkpoints.unneeded_segments(state)
        )
        fresh = [number for number in numbers if number >= self._first_uncaptured]
        with suppress(StorageError):
            self._store.backend.delete(self._unlist(fresh))

    def collect_commits(self, chains: list[range]) -> None:
        unneeded = checkpoints.unneeded_commits(self._on_disk, self._store.state.base, chains)
        self._store.log.delete(unneeded)
        self._on_disk.difference_update(unneeded)

    def _can_use_reserve(self, error: StorageError) -> bool:
        state = self._store.state
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        has_chain = state.number >= 0 and state.number - state.base < MAX_CHAIN
        return is_full and has_chain and not isinstance(error, SyncFailed)

    def _commit_once_in_step(self, whole: bool | None, fold: Fold, edit: Edit | None) -> None:
        try:
            self._commit(whole, fold, edit)
        except _Landed:
            self._commit(True, fold, edit)

    def _commit(self, whole: bool | None, fold: Fold, edit: Edit | None) -> None:
        with ExitStack() as until_written:
            with self._store.lock:
                self._store.settle()
                until_written.enter_context(self._writing)
                with self._undone_on_failure(edit):
                    captured = self._capture(whole, fold, edit)
            if captured:
                with self._undone_on_failure(edit):
                    self._publish(captured)
                self._collect(captured)

    @contextmanager
    def _undone_on_failure(self, edit: Edit | None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._store.changed = self._is_owed = True
            if edit:
                edit[1]()
            if isinstance(error, Exception):
                self._faults.note(error, pending=False)
            raise

    def _capture(self, whole: bool | None, fold: Fold, edit: Edit | None) -> _Capture | None:
        store, state = self._store, self._store.state
        self._faults.raise_fatal()
        if self._unconfirmed:
            state.confirm()
            self._unconfirmed = False
        self._sealer.finish(retry=False)
        self._faults.raise_fatal()
        store.changed |= store.chain.save(state.connectors)
        if not (store.changed or self._is_owed or whole or edit):
            return None
        self._doomed += self._unlist(sorted(checkpoints.unneeded_segments(state)))
        state.drop_dead_episodes()
        whole = self._must_fold or (self._should_fold(*fold) if whole is None else whole)
        if edit:
            edit[0](state.number + 1, state.number + 1 if whole else state.base)
        store.changed = self._is_owed = False
        self._first_uncaptured = state.catalog.next_shard.get("", 0)
        header, blobs = state.capture(whole, self.durable_next_id)
        return _Capture(header, blobs, state.index.next_id, checkpoints.pinned_chains(state))

    def _should_fold(self, factor: float, allowance: int) -> bool:
        state = self._store.state
        snapshot = sum(table.count * table.record_bytes for table in state.index.tables())
        snapshot += self._ledger_bytes + self._tail_step_bytes * len(state.tail_positions())
        too_long = state.number - state.base >= MAX_CHAIN * 3 // 4
        return too_long or state.weight > factor * snapshot + allowance

    def _publish(self, captured: _Capture) -> None:
        state, header = self._store.state, captured.header
        parts, digest, sizes = commit.encode(header, captured.blobs)
        try:
            self._store.log.publish(header["number"], parts)
        except LockedError:
            self._adopt_if_ours(header["number"])
            raise
        except BaseException:
            self._in_doubt.add(digest)
            raise
        self._in_doubt, self._must_fold = set(), False
        is_snapshot = header["base"] == header["number"]
        state.weight = (0 if is_snapshot else state.weight) + commit_weight(sizes, is_snapshot)
        state.number, state.base, state.digest = header["number"], header["base"], digest
        self._on_disk.add(state.number)
        self._unconfirmed, self.durable_next_id = True, captured.next_id
        if "tail/slots" in sizes:
            stored = sum(size[0] for name, size in sizes.items() if name.startswith("tail/"))
            self._tail_step_bytes = stored * 8 // sizes["tail/slots"][1] + 1
        if is_snapshot:
            self._ledger_bytes = sum(
                v[0] for name, v in sizes.items() if name.startswith("ledger/")
            )

    def _adopt_if_ours(self, number: int) -> None:
        """We no longer know what that commit held, so the next one is a snapshot."""
        with suppress(CorruptionError):
            found = self._store.log.header(number) if self._in_doubt else None
            if found and found.digest in self._in_doubt:
                state = self._store.state
                state.number, state.base, state.digest = number, found.header["base"], found.digest
                self._on_disk.add(number)
                self._in_doubt, self._must_fold = set(), True
                raise _Landed

    def _collect(self, captured: _Capture) -> None:
        """What cannot be deleted now is tried again after the next commit."""
        with suppress(StorageError):
            if self._doomed and not self._derived_is_stale:
                zarr_metadata.mark_stale(self._store.backend)
                self._derived_is_stale = True
            self._store.backend.delete(self._doomed)
            self._doomed = []
            self.collect_commits(captured.chains)

    def _unlist(self, numbers: list[int]) -> list[str]:
        """Take segments out of the catalog, and return their objects' keys."""
        catalog, keys = self._store.state.catalog, []
        for number in numbers:
            keys += catalog.keys_of(catalog.segments[number])
            catalog.remove(number)
        if numbers:
            self._store.release_unlisted()
        return keys
