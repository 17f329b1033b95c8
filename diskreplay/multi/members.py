"""Keeping the stores of `open_many` open, up to date, and complete as new ones appear."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from typing import Any

from diskreplay.backends.registry import open_backend
from diskreplay.errors import UsageError
from diskreplay.kernels.rng import derive_seed
from diskreplay.kernels.signals import Shield
from diskreplay.multi.discovery import is_remote, nothing_at, search
from diskreplay.multi.numbering import Numbering
from diskreplay.multi.projection import Projection
from diskreplay.multi.threads import each
from diskreplay.multi.union import Parts
from diskreplay.options import SamplerOption
from diskreplay.reading.handle import Origin, follow_forks, leave_to_parent
from diskreplay.storage.log import Log
from diskreplay.store.config import Request
from diskreplay.store.frozen import Frozen
from diskreplay.store.population import StorePopulation
from diskreplay.store.recovery import open_store
from diskreplay.store.tags import dataset_metadata

# Catching up unasked takes at most about this share of the time.
_REFRESH_SHARE = 0.1


class Members:
    """Nothing else has these stores open, so a `locked` block stands for a block of each one.

    Attributes:
        parts: all the steps of each store, by rising number.
        numbers: each store's number, by its URL and identifier. It outlasts `close`, and may be
            read without the lock.
        version: rises whenever a store comes, goes or changes.
        copy_seed: 0 in the set that was opened, and tells its copies apart.
    """

    parts: Parts
    _by_url: dict[str, StorePopulation]

    def __init__(
        self,
        addresses: list[str],
        options: dict[str, Any],
        sampler: SamplerOption | None,
        cache_bytes: int,
        refresh_every: float | None,
        fields: list[str] | None,
    ) -> None:
        self.addresses, self.sampler, self.fields = addresses, sampler, fields
        self.version = self.copy_seed = self.copies = 0
        self.closed = False
        self._options, self._cache_bytes, self._refresh_every = options, cache_bytes, refresh_every
        self._is_remote = is_remote(addresses)
        self._numbering = Numbering()
        self._listed: list[str] = []  # The URLs that the last refresh found, in their order.
        self._frozen: dict[str, Frozen] | None = None
        self.numbers: dict[tuple[str, str], int] = {}
        self._start()

    @contextmanager
    def locked(self, may_be_closed: bool = False) -> Iterator[None]:
        with Shield(), self._lock:
            if self.closed and not may_be_closed:
                raise UsageError("this set of stores is closed; dr.open_many gives an open one")
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Catch up if it is time to, but never under a call that is still running."""
        with self.locked():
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
        urls = self._listed = self._find(must_find)
        for url in self._by_url.keys() - set(urls):
            self._by_url.pop(url).store.close()
            self.version += 1
        highest = max((part.index.priorities.highest for part in self.parts.values()), default=1)
        try:
            each(lambda url: self._follow(url, highest), list(self._by_url), self._is_remote)
            self._admit([url for url in urls if url not in self._by_url], highest)
        finally:
            self._arrange()
        spent = time.monotonic() - started if version else 0.0
        wait = float("inf") if self._refresh_every is None else self._refresh_every
        self._due = time.monotonic() + (wait and max(wait, spent / _REFRESH_SHARE))
        return self.version != version

    def recover(self, missing: Exception) -> bool:
        """Catch up after missing an object. False if its store has not changed: it is damaged."""
        blamed = {
            number: part.state.digest
            for number, part in self.parts.items()
            if f"{part.store.backend.url}/" in str(missing)
        }
        for number in blamed:
            self.parts[number].store.require_pinned()
        self.refresh()
        return any(n not in self.parts or self.parts[n].state.digest != blamed[n] for n in blamed)

    def renumber(self, numbers: dict[tuple[str, str], int]) -> None:
        """Give some stores these numbers. The others are numbered as if they had just come."""
        if not numbers.items() <= self.numbers.items():
            self._numbering.replace(numbers)
            self._arrange()
            self.version += 1

    def close(self) -> None:
        for part in self._by_url.values():
            part.store.close()
        self.closed, self._by_url, self.parts = True, {}, {}

    def frozen(self) -> "Members":
        """A copy that reads these stores as they are now, and no others."""
        with self.reading():
            self._require_usual_order()
            twin, numbers = copy(self), [part.state.number for part in self._by_url.values()]
            held = {url: part.store.freeze() for url, part in self._by_url.items()}
            vars(twin).update(
                _frozen=held, _numbering=deepcopy(self._numbering), _refresh_every=None
            )
            if numbers != [max(each.commits) for each in held.values()]:
                self.refresh()  # A store has had to catch up.
        return twin

    def become_copy(self, label: int = 0) -> None:
        """A copy opens the stores again when it is first used, and keeps their numbers."""
        for part in self._by_url.values():
            leave_to_parent(part.store)
        self.copy_seed = derive_seed(self.copy_seed, self.copies, label) or 1
        self.version += 1
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        with self.locked():
            self.copies += 1
            ours = ("_lock", "parts", "_by_url")
            state = {name: value for name, value in vars(self).items() if name not in ours}
            return state | {"origin": Origin.here()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        origin = state.pop("origin")
        vars(self).update(state, _by_url={})
        self.become_copy(origin.label())

    def _require_usual_order(self) -> None:
        found = {url: url for url in self._listed if url in self._by_url}
        afresh = Numbering().assign_by_name(found)
        numbers = self._number({url: self._by_url[url] for url in found})
        usual = [self._by_url[url] for url in sorted(afresh, key=afresh.__getitem__)]
        if usual != [numbers[number] for number in sorted(numbers)]:
            raise UsageError(
                "this set has gained stores, and so has them in another order than the next job "
                "would; open it anew for a dataset with seed="
            )

    def _start(self) -> None:
        self._lock = threading.RLock()
        self.parts, self._by_url = {}, {}
        self._due, self._calls = -float("inf"), 0
        follow_forks(self)

    def _find(self, must_find: bool) -> list[str]:
        if self._frozen is not None:
            return list(self._frozen)
        found, empty = search(self.addresses, self._options["storage_options"], self._by_url)
        if must_find and empty:
            raise UsageError(
                f"{nothing_at(empty[0])}; pass allow_empty=True to follow stores yet to come"
            )
        return found

    def _follow(self, url: str, highest: float) -> None:
        part = self._by_url[url]
        store, uid, next_id = part.store, part.state.uid, part.index.next_id
        try:
            has_changed = store.refresh()
        finally:
            # Damage has shut it. It must not read as empty, so it opens anew.
            if store.access.is_closed:
                del self._by_url[url]
                self._due, self.version = -float("inf"), self.version + 1
        if has_changed:
            self.version += 1
            with store.changing() as state:
                state.index.prioritize_from(next_id if state.uid == uid else 0, highest)
                self._by_url[url] = part if state is part.state else StorePopulation(store, state)

    def _admit(self, urls: list[str], highest: float) -> None:
        """Stores that do not fit stay outside, so the set is as good as it was."""
        opened = zip(urls, each(self._open, urls, self._is_remote), strict=True)
        arrivals = {url: part for url, part in opened if part is not None}
        if not arrivals:
            return
        parts = list((self._by_url | arrivals).values())
        Projection(self.fields, parts).checked()  # Refuses stores whose fields differ.
        self.sampler = self.sampler or _common_sampler(parts)
        self._number(arrivals)
        for part in arrivals.values():
            part.index.prioritize_from(0, highest)
        self._by_url |= arrivals
        self.version += 1

    def _open(self, url: str) -> StorePopulation | None:
        """None for a store whose writer has yet to make its first commit."""
        for is_last_try in (False, True):
            try:
                frozen = self._frozen[url] if self._frozen else None
                store = open_store(Request(url, "r", **self._options, frozen=frozen))
            except UsageError:
                if is_last_try:
                    raise
                if Log(open_backend(url, self._options["storage_options"])).newest() is None:
                    break
            else:
                store.run(dataset_metadata)  # Loads it while other stores are opening.
                with store.reading() as state:
                    return StorePopulation(store, state)
        return None

    def _number(self, by_url: dict[str, StorePopulation]) -> Parts:
        keys = {url: (part.store.backend.url, part.state.uid) for url, part in by_url.items()}
        return {n: by_url[url] for url, n in self._numbering.assign_by_name(keys).items()}

    def _arrange(self) -> None:
        self.parts = dict(sorted(self._number(self._by_url).items()))
        keys = {(part.store.backend.url, part.state.uid): n for n, part in self.parts.items()}
        self.numbers = dict(sorted(keys.items()))
        # In powers of two, as a new share empties the caches.
        share = self._cache_bytes >> max(len(self.parts) - 1, 0).bit_length()
        for part in self.parts.values():
            if part.store.values.cache.budget != share:
                part.store.values.resize_cache(share)


def _common_sampler(parts: list[StorePopulation]) -> SamplerOption:
    first = parts[0]
    for part in parts:
        if part.sampler != first.sampler:
            raise UsageError(
                f"{first.store.backend.url} has sampler={first.sampler}, and "
                f"{part.store.backend.url} has {part.sampler}; choose one with sampler="
            )
    return first.sampler
