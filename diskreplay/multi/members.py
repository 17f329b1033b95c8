"""Keeping the stores of `open_many` open, up to date, and complete as new ones appear."""

import re
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from diskreplay import buffer
from diskreplay.backends.registry import open_backend
from diskreplay.copies import Origin, follow_forks
from diskreplay.errors import UsageError
from diskreplay.multi.discovery import nothing_at, stores_at
from diskreplay.multi.numbering import MAX_STORES, Numbering, each, require_same_fields
from diskreplay.native.rng import derive_seed
from diskreplay.options import Sampler
from diskreplay.storage.log import Log
from diskreplay.store.store import Store
from diskreplay.urls import shown_url

# Catching up unasked takes at most about this share of the time.
_REFRESH_SHARE = 0.1


class Fleet:
    """Whoever uses any of this holds `lock`.

    Attributes:
        stores: by rising number.
        version: rises whenever a store comes, goes or changes.
        copy_seed: 0 in the set that was opened, and tells its copies apart.
    """

    stores: dict[int, Store]
    _buffers: dict[str, buffer.Buffer]

    def __init__(
        self,
        addresses: list[str],
        options: dict[str, Any],
        sampler: Sampler | None,
        cache_bytes: int,
        refresh_every: float | None,
    ) -> None:
        self.addresses, self.sampler = addresses, sampler
        self.version = self.copy_seed = 0
        self.closed = False
        self._options, self._cache_bytes, self._refresh_every = options, cache_bytes, refresh_every
        self._is_remote = any("://" in address for address in addresses)
        self._numbering = Numbering()
        self._copies = 0
        self._start()

    def require_open(self) -> None:
        if self.closed:
            raise UsageError("this set of stores is closed; dr.open_many gives an open one")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Catch up if it is time to, but never under a call that is still running."""
        self.require_open()
        if not self._calls and time.monotonic() >= self._due:
            self.refresh()
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    def refresh(self, must_find: bool = False) -> bool:
        """Catch up with every store, and look for new ones. True if anything changed."""
        started, version = time.monotonic(), self.version
        urls = self._find(must_find)
        for url in self._buffers.keys() - set(urls):
            self._buffers.pop(url).close()
            self.version += 1
        highest = max((s.state.index.priorities.highest for s in self.stores.values()), default=1)
        try:
            each(lambda url: self._follow(url, highest), list(self._buffers), self._is_remote)
            self._admit([url for url in urls if url not in self._buffers], highest)
        finally:
            self._arrange()
        spent = time.monotonic() - started if version else 0.0
        wait = float("inf") if self._refresh_every is None else self._refresh_every
        self._due = time.monotonic() + (wait and max(wait, spent / _REFRESH_SHARE))
        return self.version != version

    def recover(self, missing: Exception) -> bool:
        """Catch up after missing an object. False if its store has not changed: it is damaged."""
        blamed = {
            number: store.state.digest
            for number, store in self.stores.items()
            if f"{store.backend.url}/" in str(missing)
        }
        self.refresh()
        return any(n not in self.stores or self.stores[n].state.digest != blamed[n] for n in blamed)

    def close(self) -> None:
        for member in self._buffers.values():
            member.close()
        self.closed, self._buffers, self.stores = True, {}, {}

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            self.require_open()
            self._copies += 1
            ours = ("lock", "stores", "_buffers")
            state = {name: value for name, value in vars(self).items() if name not in ours}
            return state | {"origin": Origin.here()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        origin = state.pop("origin")
        vars(self).update(state)
        self._become_copy(origin.label())

    def _start(self) -> None:
        self.lock = threading.RLock()
        self.stores, self._buffers = {}, {}
        self._due, self._calls = -float("inf"), 0
        follow_forks(self)

    def _become_copy(self, label: int = 0) -> None:
        """A copy opens the stores again when it is first used, and keeps their numbers."""
        self.copy_seed = derive_seed(self.copy_seed, self._copies, label) or 1
        self.version += 1
        self._start()

    def _find(self, must_find: bool) -> list[str]:
        options = self._options["storage_options"]
        found = each(
            lambda at: stores_at(at, options, self._buffers), self.addresses, self._is_remote
        )
        if must_find and [] in found:
            refusal = nothing_at(self.addresses[found.index([])])
            raise UsageError(f"{refusal}; pass allow_empty=True to follow stores yet to come")
        return list(dict.fromkeys(url for urls in found for url in urls))

    def _follow(self, url: str, highest: float) -> None:
        member = self._buffers[url]
        store = _store_of(member)
        uid, next_id = store.state.uid, store.state.index.next_id
        try:
            has_changed = member.refresh()
        finally:
            if store.closed:  # Damage has shut it. It must not read as empty, so it opens anew.
                del self._buffers[url]
                self._due, self.version = -float("inf"), self.version + 1
        if has_changed:
            self.version += 1
            store.state.index.prioritize_from(next_id if store.state.uid == uid else 0, highest)

    def _admit(self, urls: list[str], highest: float) -> None:
        """Stores that do not fit stay outside, so the set is as good as it was."""
        opened = zip(urls, each(self._open, urls, self._is_remote), strict=True)
        arrivals = {url: member for url, member in opened if member is not None}
        if not arrivals:
            return
        stores = [_store_of(member) for member in (self._buffers | arrivals).values()]
        require_same_fields(stores)
        self.sampler = self.sampler or _common_sampler(stores)
        self._number(arrivals)
        for member in arrivals.values():
            _store_of(member).state.index.prioritize_from(0, highest)
        self._buffers |= arrivals
        self.version += 1

    def _open(self, url: str) -> buffer.Buffer | None:
        """None for a store whose writer has yet to make its first commit."""
        for is_last_try in (False, True):
            try:
                return buffer.open(url, "r", cache=0, **self._options)
            except UsageError:
                if is_last_try:
                    raise
                if Log(open_backend(url, self._options["storage_options"])).newest() is None:
                    break
        return None

    def _number(self, members: dict[str, buffer.Buffer]) -> dict[int, Store]:
        """Numbers follow from names where they can, so that all processes agree on them."""
        is_first = not self._numbering.numbers
        stores = {}
        for url in sorted(members, key=lambda url: _number_in(url) is None):
            wanted, store = _number_in(url), _store_of(members[url])
            if wanted is None:
                wanted = 0 if is_first else zlib.crc32(shown_url(url).encode(errors="replace"))
            stores[self._numbering.assign((url, store.state.uid), wanted)] = store
        return stores

    def _arrange(self) -> None:
        self.stores = dict(sorted(self._number(self._buffers).items()))
        # In powers of two, as a new share empties the caches.
        share = self._cache_bytes >> max(len(self.stores) - 1, 0).bit_length()
        for store in self.stores.values():
            if store.cache.budget != share:
                store.cache_bytes = share
                store.replace_cache(share)


def _store_of(member: buffer.Buffer) -> Store:
    return member._open()[0].store


def _number_in(url: str) -> int | None:
    match = re.search(r"([0-9]+)(\.zarr)?$", url)
    return int(match[1]) if match and int(match[1]) < MAX_STORES else None


def _common_sampler(stores: list[Store]) -> Sampler | None:
    first = stores[0]
    for store in stores:
        if store.state.config.sampler != first.state.config.sampler:
            raise UsageError(
                f"{first.backend.url} has sampler={first.state.config.sampler}, and "
                f"{store.backend.url} has {store.state.config.sampler}; choose one with sampler="
            )
    return first.state.config.sampler
