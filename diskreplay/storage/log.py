"""The numbered commits of a store: finding the newest, reading a chain, publishing the next."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from diskreplay.backends.backend import COMMITS, Backend, Bytes, MissingObject, load_listed, wiped
from diskreplay.errors import CorruptionError, LockedError, StorageError, UsageError
from diskreplay.storage.commit import Commit, header_end

Result = TypeVar("Result")

HEAD = "_log/head"
MAX_CHAIN = 4096

_FIRST_READ = 2**16


def commit_key(number: int) -> str:
    return f"{COMMITS}/{number:012d}"


class Note(NamedTuple):
    """Names a commit that was made. `is_closed` adds that the derived files describe it."""

    number: int
    is_closed: bool

    def encode(self) -> bytes:
        text = b"%012d %s" % (self.number, b"closed" if self.is_closed else b"latest")
        return b"%s %08x\n" % (text, zlib.crc32(text))


class Log:
    """A chain is a snapshot, which holds the whole state, and the deltas that follow it."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._published: int | None = None

    def numbers(self, above: int = -1) -> list[int]:
        keys = self.backend.list(COMMITS, commit_key(above) if above >= 0 else "")
        names = (key.removeprefix(COMMITS + "/") for key in keys)
        return sorted(int(name) for name in names if re.fullmatch(r"[0-9]{12}", name))

    def note(self) -> Note | None:
        """The head note, which is only a witness: None if it is missing or damaged."""
        with suppress(FileNotFoundError):
            text = self.backend.read(HEAD, 64)
            note = Note(int(text[:12]), b"closed" in text) if text[:12].isdigit() else None
            if note and text == note.encode():
                return note
        return None

    def leave_note(self, note: Note) -> None:
        with suppress(StorageError):  # A commit stands without its witness.
            self.backend.replace(HEAD, [note.encode()], durable=note.is_closed)

    def newest(self) -> int | None:
        """The newest commit's number, or None where there is no store."""
        note = self.note()  # Read first: the note follows the commit that it names.
        noted = note.number if note else None
        for _ in range(3):  # A listing can miss both sides of a fold that runs beside it.
            newest = max(self.numbers(above=(noted or 0) - 1), default=None)
            if noted is None or (newest is not None and newest >= noted):
                return newest
        assert noted is not None
        raise CorruptionError(f"{self._name(noted)}, the newest commit, is missing")

    def require_newest(self) -> int:
        newest = self.newest()
        if newest is None:
            raise UsageError(f"there is no diskreplay store at {self.backend.url}")
        return newest

    def at_newest(self, read: Callable[[int], Result]) -> Result:
        """Call `read` with the newest number, again if the writer removes what it needs."""
        number = self.require_newest()
        while True:
            try:
                return read(number)
            except MissingObject:
                tried, number = number, self.require_newest()
                if number == tried:
                    raise

    def header(self, number: int) -> Commit:
        """A commit without its blobs."""
        try:
            start = self.backend.read(commit_key(number), _FIRST_READ)
            if (end := header_end(self._name(number), start)) > len(start):
                start = self.backend.read(commit_key(number), end)
        except FileNotFoundError:
            raise MissingObject(f"{self._name(number)} is missing") from None
        return self._checked(number, Commit(self._name(number), np.frombuffer(start, np.uint8)))

    def read(self, first: int, last: int) -> Iterator[Commit]:
        """The commits from `first` to `last`, inclusive."""
        if last - first > MAX_CHAIN:
            raise CorruptionError(
                f"{self._name(last)} is damaged: its chain is over the limit of {MAX_CHAIN} commits"
            )
        keys = [commit_key(number) for number in range(first, last + 1)]
        for number, (name, content) in enumerate(load_listed(self.backend, keys), first):
            yield self._checked(number, Commit(name, content))

    def publish(self, number: int, parts: list[Bytes]) -> None:
        """Make a commit durable, or raise `LockedError` if another writer has gone ahead."""
        overtaken = LockedError(
            f"another writer has taken over {self.backend.url}; changes since the last commit "
            "are not saved"
        )
        try:
            self.backend.create(commit_key(number), parts)
        except FileExistsError:
            raise overtaken from None
        if not self.backend.is_local:
            near = self.numbers(above=number - 2)
            # A writer that slept through a takeover may find its next number free again.
            if max(near, default=number) > number:
                raise overtaken
            if self._published == number - 1 and self._published not in near:
                with suppress(StorageError):
                    self.delete([number])  # It would damage any store that is made here.
                raise LockedError(wiped(self.backend.url))
        self._published = number
        self.leave_note(Note(number, is_closed=False))

    def delete(self, numbers: Iterable[int]) -> None:
        self.backend.delete([commit_key(number) for number in numbers])

    def _name(self, number: int) -> str:
        return f"{self.backend.url}/{commit_key(number)}"

    @staticmethod
    def _checked(number: int, commit: Commit) -> Commit:
        if commit.header["number"] != number:
            raise commit.damaged(f"it holds commit {commit.header['number']}")
        return commit
