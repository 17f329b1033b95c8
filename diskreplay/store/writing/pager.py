"""Moving the loose parts of a large index into page files, while other calls go on."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from diskreplay.backends.backend import Backend, Upload, create_together
from diskreplay.errors import CorruptionError, StorageError
from diskreplay.index import index as indexes
from diskreplay.index import table as tables
from diskreplay.index.table import Table
from diskreplay.native.threads import in_background
from diskreplay.storage import ledger as ledgers
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.pages import Encoded, PageFile
from diskreplay.store.state import State

# A file is written again once one of its records in this many is loose. That bounds both how much
# more is written than has changed, and how much of the index an opening must go through.
WHILE_OPEN, AT_CLOSE = 16, 256
_WIDE_WHILE_OPEN = 2  # Wide records are then written under 4 times, with deltas and snapshots.

_ATTEMPTS = 64
_BATCH_BYTES = 2**22
_PAGES_A_TURN = 512
_MOST_BEHIND = 8  # The groups of new steps that may be unwritten before adding waits.

_Due = deque[tuple[Table | Ledger, int]]


class Pager:
    """Files are copied and listed under the store's lock, and written by a thread in between.

    One batch is under way at a time. Its thread never takes the lock, so the holder may wait.

    Args:
        guard: gives a block that holds the lock.
    """

    def __init__(
        self, backend: Backend, state: State, guard: Callable[[], AbstractContextManager[object]]
    ) -> None:
        self._backend, self._state, self._guard = backend, state, guard
        self._thread: threading.Thread | None = None
        self._drafts: list[tuple[Table | Ledger, tables.Draft | ledgers.Draft]] = []
        self._files: list[PageFile] = []
        self._error: Exception | None = None

    def write_due(self, sparseness: int) -> None:
        """Write every file that is worth it, before a commit."""
        # Listing the first files adds fences, which a second round pages before a store is closed.
        for _ in range(1 if sparseness == WHILE_OPEN else 2):
            with self._guard():
                self._state.drop_dead()
                self._begin_paging()
            if self._state.index.steps.is_paged:
                self._sum_masses()
            self.wait()
            with self._guard():
                self._finish()
                due = self._due(sparseness)
            is_writing = bool(due)
            while is_writing:
                self.wait()
                with self._guard():
                    self._finish()
                    self._start(due)
                    is_writing = bool(self._drafts)

    def keep_up(self) -> None:
        """Page new steps as they are sealed, and wait if that falls behind. The lock is held."""
        self._begin_paging()
        index, scale = self._state.index, self._state.stored_scale
        size = index.steps.directory.per_file << index.steps.shift
        sealed = self._limit(index.steps) // size if index.steps.is_paged else 0
        while (behind := sealed - self._written()) > 0:
            if behind < _MOST_BEHIND and self._thread and self._thread.is_alive():
                return
            self._finish()
            if (group := self._written()) >= sealed:
                return
            if scale:
                with suppress(CorruptionError):  # While the pages are sure to be loaded.
                    index.priorities.catch_up(scale, _PAGES_A_TURN)
            due = [
                each for each in self._due(WHILE_OPEN) if self._is_new(*each, (group + 1) * size)
            ]
            self._start(deque(due), most_bytes=8 * _BATCH_BYTES)
            if (index.steps, group) not in [
                (source, draft.group) for source, draft in self._drafts
            ]:
                return

    def wait(self) -> None:
        """Wait for the batch that is being written, without needing the lock."""
        if thread := self._thread:
            thread.join()

    def _written(self) -> int:
        """The first group of steps that no file has held whole."""
        steps = self._state.index.steps
        assert steps.fences is not None
        return max(steps.fences.count, steps.start >> steps.shift) // steps.directory.per_file

    def _is_new(self, source: Table | Ledger, group: int, end: int) -> bool:
        """Whether a group has never been written whole. One of steps must lie below `end`."""
        if not isinstance(source, Table):
            return group not in source.directory.files
        size, file = source.directory.per_file, source.directory.files.get(group)
        limit = end if source in self._state.index.step_tables() else source.count
        return (file is None or file.pages < size) and (group + 1) * size << source.shift <= limit

    def _begin_paging(self) -> None:
        index, small = self._state.index, indexes.SMALL_BYTES
        if index.is_paged or sum(table.held_bytes for table in index.tables()) > 2 * small:
            for table in index.tables():
                if table is not index.segments and table.held_bytes > small // 16:
                    table.begin_paging()

    def _due(self, sparseness: int) -> _Due:
        due: _Due = deque()
        for table in self._state.index.tables():
            own = _WIDE_WHILE_OPEN if table.is_wide and sparseness == WHILE_OPEN else sparseness
            groups = table.due_groups(own, self._limit(table)) if table.is_paged else []
            due += [(table, group) for group in groups]
        for ledger in self._state.ledgers().values():
            due += [(ledger, group) for group in ledger.due_groups(sparseness)]
        return due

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

    def _start(self, due: _Due, most_bytes: int = _BATCH_BYTES) -> None:
        """Take a batch from the files that are due. The last batch must have been finished."""
        state, size = self._state, 0
        while due and size < most_bytes:
            source, group = due.popleft()
            with suppress(CorruptionError):  # Its loose records stay in the commits.
                if isinstance(source, Ledger):
                    self._drafts.append((source, source.draft(group)))
                    size += _BATCH_BYTES
                elif source in state.index.tables() and (
                    draft := source.draft(group, self._limit(source))
                ):
                    self._drafts.append((source, draft))
                    size += max(draft.pages.nbytes, _BATCH_BYTES // 8)
        if self._drafts:
            self._thread = in_background("pages", self._write)

    def _write(self) -> None:
        try:
            self._files = self._create([draft.encode() for _, draft in self._drafts])
        except Exception as error:
            self._error = error

    def _create(self, batch: list[Encoded]) -> list[PageFile]:
        """All or none."""
        state = self._state
        for _ in range(_ATTEMPTS):
            numbered = enumerate(batch, state.next_file)
            files = [each.to_file(number, born=state.number + 1) for number, each in numbered]
            state.next_file += len(batch)
            # A writer that has lost the store may fill a number.
            if create_together(self._backend, [Upload(file.key, parts) for file, parts in files]):
                return [file for file, _ in files]
        raise StorageError(f"new pages of {self._backend.url} keep finding their names taken")

    def _finish(self) -> None:
        """Wait for the batch, list the files that it has written, and raise any failure."""
        self.wait()
        state, index = self._state, self._state.index
        while self._files:  # Each stays until it is listed, so that a failure loses none.
            (source, draft), file, state.is_dirty = self._drafts[0], self._files[0], True
            if isinstance(source, Ledger) and isinstance(draft, ledgers.Draft):
                source.install(draft, file)
            elif isinstance(draft, tables.Draft) and source in index.tables():
                assert isinstance(source, Table)
                if pages := source.install(draft, file, may_unload=source is not index.streams):
                    index.note_unloading(source, pages, has_changed=False)
            else:  # Its field has been dropped meanwhile.
                state.shelf.released.append(file)
            del self._drafts[0], self._files[0]
        error, self._thread, self._drafts, self._error = self._error, None, [], None
        if error:
            raise error
