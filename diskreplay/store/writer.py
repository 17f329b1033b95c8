"""The one writer of a store: its parts, its commits, and its closing."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from diskreplay import checks
from diskreplay.errors import StorageError, UsageError
from diskreplay.storage.tail import Tail
from diskreplay.store import checkpoints, zarr_metadata
from diskreplay.store.adder import Adder
from diskreplay.store.committer import CLOSED_RESERVE, FOLD_AT_CLOSE, Committer
from diskreplay.store.compactor import Compactor
from diskreplay.store.faults import Faults
from diskreplay.store.intake import Intake
from diskreplay.store.sealer import Sealer
from diskreplay.store.store import Store

_SHORTEST_INTERVAL = 0.01
_TIMER_PATIENCE = 0.5


class Writer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.faults = Faults()
        self._sealer = Sealer(store, self.faults)
        self.committer = Committer(store, self._sealer, self.faults)
        self._compactor = Compactor(store, self._sealer)
        self._intake = Intake(store, self._sealer, self.committer)
        self.adder = Adder(store, self._intake, self.faults)
        self.advice = self._intake.advice
        self._closing = threading.Event()
        self._timer: threading.Thread | None = None
        store.settle, store.shield = self._intake.drain, self.faults.shield

    def flush_regularly(self, seconds: float) -> None:
        def run() -> None:
            while not self._closing.wait(max(seconds, _SHORTEST_INTERVAL)):
                try:
                    if self._store.changed and not self.faults.fatal:
                        self.flush()
                except Exception as error:
                    self.faults.note(error)

        self._timer = threading.Thread(target=run, name="diskreplay-flush", daemon=True)
        self._timer.start()

    def flush(self) -> None:
        """Commit first: on a full disk, that is what frees the room to compact."""
        self.faults.raise_fatal()
        had_changes = self._store.changed
        self.committer.commit()
        self.faults.latest = self.faults.fatal  # What an earlier failure left unsaved is now saved.
        if had_changes and self._compactor.tidy():
            with suppress(StorageError):
                self.committer.commit()

    def compact(self) -> None:
        self.committer.commit()
        with self._store.lock, self._store.shield:
            self._store.settle()
            self._intake.seal_all()
            self._store.state.drop_dead_episodes(lazily=False)
        self._compactor.compact(self.committer.commit)
        self.committer.commit(snapshot=True)

    def checkpoint(self, name: Any, metadata: Any) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 200:
            raise UsageError(f"a checkpoint's name is text of 1 to 200 characters, not {name!r}")
        metadata = checks.json_value("metadata", {} if metadata is None else metadata)
        with self._store.lock, self._store.shield:
            self._store.settle()
            state = self._store.state
            replaced = state.checkpoints.get(name)

            def restore() -> None:
                state.checkpoints.pop(name, None)
                state.checkpoints.update({name: replaced} if replaced else {})

            def enter(number: int, base: int) -> None:
                state.checkpoints[name] = checkpoints.checkpoint_entry(
                    state, number, base, metadata
                )

            # The old entry pins its segments until the new one is durable.
            self.committer.commit(edit=(enter, restore))
            if replaced and checkpoints.unneeded_segments(state):
                self._store.changed = True
                self.committer.commit()

    def delete_checkpoint(self, name: Any) -> None:
        with self._store.lock, self._store.shield:
            self._store.settle()
            self.faults.raise_fatal()
            entries = self._store.state.checkpoints
            del entries[checkpoints.known_checkpoint(entries, name)]
            self._store.changed = True
        self.flush()

    def close(self) -> None:
        """Commit and let go. The lock is released even if that fails."""
        self._end(self._finish)

    def abandon(self) -> None:
        """Let go without committing, and leave the store as its last commit has it."""
        self._end(self._discard)

    def _end(self, last_work: Callable[[], None]) -> None:
        self._closing.set()
        if self._timer and self._timer is not threading.current_thread():
            # It may be waiting for a lock that our caller holds. Then it will find us closed.
            self._timer.join(_TIMER_PATIENCE)
        with self._store.shield, self._compactor.alone(), self._store.lock:
            if self._store.closed:
                return
            try:
                last_work()
            finally:
                self._sealer.wait()
                self.committer.wait()
                self.adder.leave_short_path()
                self._store.shut()
                self._store.backend.unlock()

    def _finish(self) -> None:
        store, state = self._store, self._store.state
        store.settle()
        self.faults.raise_fatal()
        try:
            self._intake.seal_all()
        except StorageError:
            self.committer.commit()  # The steps may still fit, as a delta, and it may free room.
            self._after_commit(self._intake.seal_all)
        if self._intake.has_begun:
            state.ids_open, store.changed = False, True
        if store.changed and state.schema:
            state.tail = Tail(state.schema, 0)
            self._compactor.tidy()
        self.committer.commit(fold=FOLD_AT_CLOSE)
        store.backend.keep_reserve(CLOSED_RESERVE)
        self._after_commit(lambda: zarr_metadata.write(store.backend, state))

    def _discard(self) -> None:
        self.committer.wait()
        self._sealer.finish(retry=False)
        if not self.faults.fatal:
            self.committer.discard_uncommitted(live_too=True)
            self._store.backend.keep_reserve(CLOSED_RESERVE)

    @staticmethod
    def _after_commit(work: Callable[[], None]) -> None:
        try:
            work()
        except StorageError as error:
            error.add_note("Every step is committed, but plain zarr cannot read the store yet.")
            raise
