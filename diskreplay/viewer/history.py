"""Writing one edit at a time, so that the last can be taken back.

The store is open for writing only during an edit, so other processes can write between edits.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import diskreplay as dr
from diskreplay.errors import Error, UsageError
from diskreplay.multi.discovery import Options
from diskreplay.store.overview import require_no_writer
from diskreplay.store.rewind import BEFORE_REWIND
from diskreplay.view import store_of

_BEFORE_EDIT = "before-last-edit-"


class Edit(NamedTuple):
    """`summary` is for the reviewer, as in "tag episode 3 with good=true"."""

    episode: int
    summary: str
    apply: Callable[[dr.Buffer], Any]


class History:
    """For one thread at a time.

    An undo rewinds, so it is offered only while the newest commit is one that was made here.
    """

    def __init__(self, url: str, options: Options) -> None:
        self._url, self._options = url, options
        self._start = time.strftime("before-review-%Y%m%d-%H%M%S")
        self._last: Edit | None = None
        self._before_last = ""  # A checkpoint's name.
        self._own_commit = ""

    def undoable(self) -> Edit | None:
        """Raises: `LockedError` if another process is writing the store."""
        if require_no_writer(self._url, self._options) != self._own_commit:
            self._last = None
        return self._last

    def make(self, edit: Edit) -> Edit:
        # A new name each time, so that an edit that fails leaves the one before it undoable.
        name = _BEFORE_EDIT + secrets.token_hex(4)
        self.undoable()
        try:
            with self._writer() as buffer:
                if self._start not in buffer.checkpoints:
                    buffer.checkpoint(self._start)
                buffer.checkpoint(name)
                edit.apply(buffer)
                buffer.flush()
                self._last, self._before_last = edit, name
                self._drop_spent(buffer)
        except Exception:
            self._tidy()
            if self._before_last != name:  # Otherwise the edit itself is safe.
                raise
        return edit

    def undo(self) -> Edit:
        if (edit := self.undoable()) is None:
            raise UsageError("there is no edit to undo, or another process has written since")
        with self._open("r") as reader:
            evicts = store_of(reader).run(lambda state: state.config.evicts)
            if evicts and BEFORE_REWIND in reader.checkpoints:
                raise UsageError(f"it would replace the checkpoint {BEFORE_REWIND!r}")
        left = self._own_commit
        with self._writer(self._before_last) as buffer:
            self._last = None
            # Anything else there is somebody's work, so it stays.
            with self._open("r", BEFORE_REWIND) as kept:
                is_ours = store_of(kept).run(lambda state: state.digest) == left
            if is_ours:
                buffer.delete_checkpoint(BEFORE_REWIND)
            self._drop_spent(buffer)
        return edit

    def close(self) -> None:
        if self._before_last:
            self._last = None
            self._tidy()

    def _tidy(self) -> None:
        """If this fails, the next edit drops what is left."""
        with suppress(Error, OSError):
            self.undoable()
            with self._writer() as buffer:
                self._drop_spent(buffer)

    def _drop_spent(self, buffer: dr.Buffer) -> None:
        needed = self._before_last if self._last else ""
        for name in list(buffer.checkpoints):
            if name.startswith(_BEFORE_EDIT) and name != needed:
                buffer.delete_checkpoint(name)
        self._before_last = needed

    @contextmanager
    def _writer(self, checkpoint: str | None = None) -> Iterator[dr.Buffer]:
        buffer = self._open("a", checkpoint)
        store = store_of(buffer)
        state = store.run(lambda state: state)
        try:
            yield buffer
            buffer.close()
        finally:
            store.close(commit=False)  # An edit that was reported as failed must not land.
            self._own_commit = state.digest

    def _open(self, mode: Any, checkpoint: str | None = None) -> dr.Buffer:
        return dr.open(
            self._url, mode, checkpoint=checkpoint, flush_every=None, storage_options=self._options
        )
