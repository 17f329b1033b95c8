"""A mapping of JSON values that knows what changed since the last commit.

A long one lies in page files. Commits hold only its *loose* entries: those that differ from them.
"""

import json
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import NONSENSE
from diskreplay.storage.commit import Blob, Commit
from diskreplay.storage.pages import Directory, Encoded, PageFile, Shelf, encode_page

_RECORDS_AN_ENTRY = 16  # So a page has this many times fewer entries than a table's has records.
_LEAST_PAGES = 4
_JOURNAL_KEYS = 4096


class Draft(NamedTuple):
    """A copy of one group's entries, by page."""

    group: int
    pages: list[dict[str, Any]]

    def encode(self) -> Encoded:
        stored = [encode_page(json.dumps(page).encode()) if page else b"" for page in self.pages]
        sizes = np.array([len(page) for page in stored])
        return Encoded(b"".join(stored), sizes, sum(map(len, self.pages)))


class Ledger(MutableMapping[str, Any]):
    """Values are replaced whole, never changed in place, and are never None.

    Args:
        shelf: without one, it is never paged.
        is_numbered: its keys are numbers, and paged in order. Others are paged by their hash.
        check: raises `ValueError` for a key and a value that a store must not hold.
        stays_loaded: keep in memory what is written to a file, which would be read straight back.
    """

    def __init__(
        self,
        name: str = "",
        shelf: Shelf | None = None,
        is_numbered: bool = True,
        check: Callable[[str, Any], object] | None = None,
        stays_loaded: bool = False,
    ) -> None:
        self._stays_loaded = stays_loaded
        self.name, self._is_numbered, self.check = name, is_numbered, check
        self._is_pageable, shelf = shelf is not None, shelf or Shelf()
        self.directory = Directory(f"ledger/{name}", shelf, shelf.file_pages)
        self._page_entries = max(shelf.page_records // _RECORDS_AN_ENTRY, 1)
        self._entries: dict[str, Any] = {}
        self._loose: dict[int, set[str]] = {}  # By group. A key without an entry was removed.
        self._loaded: set[int] = set()
        self._changed: set[str] = set()
        self._captured: set[str] = set()
        self._version, self._journal = 0, deque[str](maxlen=_JOURNAL_KEYS)

    def __getitem__(self, key: str) -> Any:
        if key not in self._entries and self.directory.files:
            self._load([self._page_of(key)])
        return self._entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._enter(key, value)
        self._changed.add(key)

    def __delitem__(self, key: str) -> None:
        self[key]
        self[key] = None

    def __iter__(self) -> Iterator[str]:
        self._load_groups(self.directory.files)
        return iter(self._entries)

    def __len__(self) -> int:
        self._load_groups(self.directory.files)
        return len(self._entries)

    @property
    def is_paged(self) -> bool:
        return bool(self.directory.files)

    def some(self, keys: Iterable[str]) -> dict[str, Any]:
        """The entries of those keys that have one, whose pages are read together."""
        keys = list(keys)
        if self.is_paged:
            self._load({self._page_of(key) for key in keys if key not in self._entries})
        return {key: self._entries[key] for key in keys if key in self._entries}

    def changes_since(self, version: int) -> tuple[int, list[str] | None]:
        """The present version, and the keys that were set since another, unless that is unknown."""
        count = self._version - version
        is_known = version >= 0 and count <= len(self._journal)
        return self._version, list(islice(reversed(self._journal), count)) if is_known else None

    def abandon(self, numbers: Iterable[int], floor: int) -> None:
        """Remove entries that nobody will ask for again, and read no page for it. Those that only
        a file holds stay until all of its numbers are below `floor`."""
        for key in filter(self._entries.__contains__, map(str, numbers if self._entries else ())):
            self[key] = None
        below = floor // self._page_entries // self.directory.per_file
        for group in [group for group in self.directory.files if group < below]:
            self.directory.put(group, None)
            self._loose.pop(group, None)

    def keys_unlike(self, other: "Ledger") -> list[str]:
        """Those with another value in another state of the store. No shared file is read."""
        groups = self.directory.groups_unlike(other.directory)
        keys = self.loose_keys(groups) | other.loose_keys(groups)
        return [key for key in keys if self.get(key) != other.get(key)]

    def loose_keys(self, groups: Iterable[int] = ()) -> set[str]:
        """Those that differ from the files, and all of some groups."""
        self._load_groups(groups)
        return set().union(*self._loose.values(), *map(self._entries_of, groups))

    def salvage(self) -> dict[str, Any]:
        """All the entries that are loose, or in a page that is intact."""
        found: dict[str, Any] = {}
        loose = self.loose_keys()
        for _, plain in self.directory.salvage()[0]:
            with suppress(*NONSENSE):
                found |= {key: each for key, each in json.loads(plain).items() if key not in loose}
        return found | self._entries

    # Commits

    def capture(self, whole: bool) -> dict[str, Blob]:
        """The loose entries, or those changed since the last `confirm`. A removal is null."""
        self._captured |= self._changed
        self._changed = set()
        if whole and not self.is_paged:
            entries = self._entries
        else:
            keys = self.loose_keys() if whole else self._captured
            entries = {key: self._entries.get(key) for key in sorted(keys)}
        blobs = {f"ledger/{self.name}": Blob(json.dumps(entries).encode())} if entries else {}
        return blobs | self.directory.capture(whole)

    def confirm(self) -> None:
        """Note that the last capture is durable."""
        self._captured = set()
        self.directory.confirm()

    def apply(self, commit: Commit) -> dict[str, Any]:
        """Follow a commit, and return the entries that it holds."""
        part = f"ledger/{self.name}"
        entries = json.loads(commit.blob(part).tobytes()) if commit.has(part) else {}
        if commit.is_snapshot:
            self._entries, self._loose, self._loaded = {}, {}, set()
        groups = list(self.directory.apply(commit))
        if groups or commit.is_snapshot:  # Then it does not name all that has changed.
            self._version += 1
            self._journal.clear()
        for group in groups:
            if self._entries or self._loaded or self._loose:
                self._unload(group)
        for key, value in entries.items():
            if self.check and value is not None:
                self.check(key, value)
            self._enter(key, value)
        return entries

    # Writing pages

    def due_groups(self, sparseness: int) -> list[int]:
        """Those in which at least one entry in `sparseness` is loose."""
        files, least = self.directory.files, _LEAST_PAGES * self._page_entries
        sizes = {group: files[group].records if group in files else 0 for group in self._loose}
        is_due = {g: len(self._loose[g]) >= max(sizes[g] // sparseness, least) for g in sizes}
        return sorted(group for group, due in is_due.items() if due)

    def draft(self, group: int) -> Draft:
        self._load_groups([group])
        pages: list[dict[str, Any]] = [{} for _ in range(self.directory.per_file)]
        for key, value in self._entries_of(group).items():
            pages[self._page_of(key) % len(pages)][key] = value
        return Draft(group, pages)

    def install(self, draft: Draft, file: PageFile) -> None:
        """List a draft's file. What has changed since the draft stays loose."""
        written = {key: value for page in draft.pages for key, value in page.items()}
        now = self._entries_of(draft.group)
        settled = self._loose.get(draft.group, set()) | written.keys()
        self._changed -= settled
        self._captured -= settled
        self._unload(draft.group)
        self.directory.put(draft.group, file)
        if self._stays_loaded and written:
            self._entries.update(written)
            self._loaded.update(self._pages_of(draft.group))
        for key in written.keys() | now.keys():
            if written.get(key) is not now.get(key):
                self[key] = now.get(key)
        if not written:
            self.directory.put(draft.group, None)

    def _enter(self, key: str, value: Any) -> None:
        self._version += 1
        self._journal.append(key)
        if value is None:
            self._entries.pop(key, None)
        else:
            self._entries[key] = value
        if self._is_pageable:
            group = self._page_of(key) // self.directory.per_file
            loose = self._loose.setdefault(group, set())
            if value is not None or group in self.directory.files:
                loose.add(key)
            else:
                loose.discard(key)
            if not loose:
                del self._loose[group]

    def _page_of(self, key: str) -> int:
        if self._is_numbered:
            return int(key) // self._page_entries
        return zlib.crc32(key.encode(errors="surrogatepass")) % self.directory.per_file

    def _pages_of(self, group: int) -> range:
        return range(group * self.directory.per_file, (group + 1) * self.directory.per_file)

    def _entries_of(self, group: int) -> dict[str, Any]:
        """Those that are in memory."""
        if not self._is_numbered:
            return dict(self._entries)
        pages, size = self._pages_of(group), self._page_entries
        keys = map(str, range(pages.start * size, pages.stop * size))
        return {key: self._entries[key] for key in keys if key in self._entries}

    def _unload(self, group: int) -> None:
        for key in self._entries_of(group):
            del self._entries[key]
        self._loose.pop(group, None)
        self._loaded.difference_update(self._pages_of(group))

    def _load_groups(self, groups: Iterable[int]) -> None:
        for group in sorted(self.directory.files.keys() & set(groups)):
            self._load(self._pages_of(group))

    def _load(self, pages: Iterable[int]) -> None:
        wanted = sorted(set(pages) - self._loaded)
        for page, plain in self.directory.read(wanted) if wanted else ():
            loose = self._loose.get(page // self.directory.per_file, ())
            try:
                entries = {k: v for k, v in json.loads(plain).items() if k not in loose}
                for key, value in entries.items() if self.check else ():
                    self.check(key, value)  # type: ignore[misc]
            except NONSENSE as error:
                raise self.directory.damaged(page, f"a page makes no sense ({error})") from error
            self._entries.update(entries)
            self._loaded.add(page)
        self._loaded.update(wanted)
