"""Moving the loose parts of a large index into page files, while other calls go on."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from diskreplay.backends.backend import Backend
from diskreplay.errors import CorruptionError, StorageError
from diskreplay.index import index as indexes
from diskreplay.index.table import Table
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.pages import Encoded, PageFile
from diskreplay.store.state import State

# A file is written again once one of its records in this many is loose. That bounds both how much
# more is written than has changed, and how much of the index an opening must go through.
WHILE_OPEN, AT_CLOSE = 16, 256

_ATTEMPTS = 64
_PAGES_A_TURN = 256


class Pager:
    """Holds the store's lock only to copy one file's records, and to list that file.

    Args:
        guard: gives a block in which the state is ours.
    """

    def __init__(
        self, backend: Backend, state: State, guard: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self.busy = threading.RLock()  # Never waited for while the store's lock is held.
        self._backend, self._state, self._guard = backend, state, guard

    def write_due(self, sparseness: int) -> None:
        """Write every file that is worth it, unless another thread is doing so."""
        if not self.busy.acquire(blocking=False):
            return
        try:
            first = self._state.next_file
            self._write_round(sparseness, only_new=False)
            if self._state.next_file != first:  # Steps may have poured in, and fences have grown.
                self._write_round(sparseness, only_new=sparseness == WHILE_OPEN)
        finally:
            self.busy.release()

    def _write_round(self, sparseness: int, only_new: bool) -> None:
        state = self._state
        with self._guard():
            state.drop_dead()
            self._begin_paging()
        if state.index.steps.is_paged:
            self._sum_masses()
        with self._guard():
            due = self._due(sparseness)
        for source, group in due:
            if not (only_new and group in source.directory.files):
                with suppress(CorruptionError):  # Its loose records stay in the commits.
                    self._write(source, group)

    def _due(self, sparseness: int) -> list[tuple[Table | Ledger, int]]:
        due: list[tuple[Table | Ledger, int]] = []
        for table in self._state.index.tables():
            groups = table.due_groups(sparseness, self._limit(table)) if table.is_paged else []
            due += [(table, group) for group in groups]
        for ledger in self._state.ledgers().values():
            due += [(ledger, group) for group in ledger.due_groups(sparseness)]
        return due

    def _begin_paging(self) -> None:
        index, small = self._state.index, indexes.SMALL_BYTES
        if index.is_paged or sum(table.held_bytes for table in index.tables()) > 2 * small:
            for table in index.tables():
                if table is not index.segments and table.held_bytes > small // 16:
                    table.begin_paging()

    def _limit(self, table: Table) -> int:
        """The records of the tail's steps stay loose, beside their values."""
        index = self._state.index
        if table in index.step_tables():
            return index.position_from(self._state.unsealed_from)
        return table.count

    def _sum_masses(self) -> None:
        """Spares the commit, which would do all this in one turn."""
        state, steps = self._state, self._state.index.steps
        with suppress(CorruptionError):
            for _ in range((steps.count - steps.start >> steps.shift) // _PAGES_A_TURN):
                with self._guard():
                    scale = state.stored_scale
                    if scale is None or state.index.priorities.catch_up(scale, _PAGES_A_TURN):
                        break
        with self._guard():
            state.store_masses()

    def _write(self, source: Table | Ledger, group: int) -> None:
        if isinstance(source, Ledger):
            with self._guard():
                entries = source.draft(group)
            file = self._create(entries.encode())
            with self._guard():
                source.install(entries, file)
                self._state.is_dirty = True
            return
        with self._guard():
            records = source.draft(group, self._limit(source))
        if records is not None:
            file, index = self._create(records.encode()), self._state.index
            with self._guard():
                if pages := source.install(records, file, may_unload=source is not index.streams):
                    index.note_unloading(source, pages, has_changed=False)
                self._state.is_dirty = True

    def _create(self, encoded: Encoded) -> PageFile:
        state = self._state
        for _ in range(_ATTEMPTS):
            file, parts = encoded.to_file(state.next_file, born=state.number + 1)
            state.next_file += 1
            with suppress(FileExistsError):  # A writer that has lost the store may fill a number.
                self._backend.create(file.key, parts)
                return file
        raise StorageError(f"new pages of {self._backend.url} keep finding their names taken")
