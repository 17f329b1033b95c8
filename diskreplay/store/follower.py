"""How a reader loads a store that a writer may be changing, and catches up with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from diskreplay.backends.backend import Backend, MissingObject
from diskreplay.index import records as r
from diskreplay.index.index import Index
from diskreplay.options import Sampler
from diskreplay.storage.cache import HotCache
from diskreplay.storage.commit import Commit
from diskreplay.storage.log import Log
from diskreplay.store.checkpoints import known_checkpoint
from diskreplay.store.state import State, blaming
from diskreplay.store.store import Store

Result = TypeVar("Result")


def at_newest(log: Log, read: Callable[[int], Result]) -> Result:
    """Call `read` with the newest commit's number, again if the writer removes what it needs."""
    number = log.require_newest()
    while True:
        try:
            return read(number)
        except MissingObject:
            tried, number = number, log.require_newest()
            if number == tried:
                raise


def load(backend: Backend, checkpoint: str | None = None) -> State:
    log = Log(backend)

    def read(number: int) -> State:
        state = State.load(log, number, backend.scratch, share=True)
        if checkpoint is None:
            return state
        entry = state.checkpoints[known_checkpoint(state.checkpoints, checkpoint)]
        return State.load(log, entry["commit"], backend.scratch, share=True)

    return at_newest(log, read)


class Follower:
    """Keeps what is the reader's own: its generator, its sampler and the priorities that it set."""

    def __init__(self, store: Store, sampler: Sampler | None, is_pinned: bool) -> None:
        self._store = store
        self._sampler = sampler
        self._is_pinned = is_pinned

    def refresh(self) -> bool:
        """True if there was a newer commit. The caller holds the store's lock."""
        store, before = self._store, self._store.state
        if self._is_pinned:
            return False
        newest = at_newest(store.log, store.log.header)
        if newest.digest == before.digest:
            return False
        with store.shield:
            self._catch_up(newest)
        return True

    def _catch_up(self, newest: Commit) -> None:
        store, before = self._store, self._store.state
        drawer, sampled = before.drawer, before.index.counters[r.SAMPLED]
        # Deltas leave the reader's priorities alone unless the writer has some too.
        with blaming(newest):
            own = (
                _OwnPriorities(before) if "priorities" in newest.header["index"]["tables"] else None
            )
        if not self._apply_deltas(newest.header["base"], newest.header["number"]):
            own, store.state = own or _OwnPriorities(before), load(store.backend)
            if store.state.uid != before.uid:
                store.cache, own = HotCache(store.cache.budget), None
        state = store.state
        state.drawer = drawer
        state.index.counters[r.SAMPLED] = max(sampled, state.index.counters[r.SAMPLED])
        state.config = replace(state.config, sampler=self._sampler or state.config.sampler)
        if own:
            own.restore(state.index)
        store.release_unlisted()

    def _apply_deltas(self, base: int, newest: int) -> bool:
        """False if the state must be loaded anew."""
        state, log = self._store.state, self._store.log
        if base != state.base or newest <= state.number:
            return False
        try:
            commits = list(log.read(state.number + 1, newest))
            for commit in commits:  # The state must not be left halfway by a damaged one.
                commit.verify()
        except MissingObject:
            return False
        if commits[0].header["parent"] != state.digest:
            return False
        try:
            state.follow(iter(commits), share=True)
        except BaseException:
            self._store.shut()
            raise
        return True


class _OwnPriorities:
    """Those that a reader has set, by id."""

    def __init__(self, state: State) -> None:
        index, table = state.index, state.index.priorities.table
        positions = np.flatnonzero(table.dirty[: table.count]) if table else np.zeros(0, np.int64)
        self._ids, self._values = index.describe(positions).ids, index.priorities.read(positions)
        self._highest, self._next_id = index.priorities.highest, index.next_id
        self._sets_all = table is not None and not index.priorities.is_stored

    def restore(self, index: Index) -> None:
        priorities = index.priorities
        if self._sets_all:
            index.prioritize_from(self._next_id, self._highest)
        if len(self._ids):
            priorities.update(self._ids, self._values)
            priorities.highest = max(self._highest, priorities.highest)
