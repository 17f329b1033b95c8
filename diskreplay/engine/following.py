"""How a reader loads a store that a writer may be changing, and catches up with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from diskreplay.batch import Array
from diskreplay.engine.retention import known_checkpoint
from diskreplay.engine.state import State
from diskreplay.engine.store import Store
from diskreplay.index import records as r
from diskreplay.policies import Sampler
from diskreplay.storage.commit import Commit
from diskreplay.storage.hot_cache import HotCache
from diskreplay.storage.log import Log
from diskreplay.storage.objects import MissingObject, Objects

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


def load(objects: Objects, checkpoint: str | None = None) -> State:
    log = Log(objects)

    def read(number: int) -> State:
        state = State.load(log, number, objects.scratch, share=True)
        if checkpoint is None:
            return state
        entry = state.checkpoints[known_checkpoint(state.checkpoints, checkpoint)]
        return State.load(log, entry["commit"], objects.scratch, share=True)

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
        ids, priorities = _own_priorities(before)
        own = before.drawer, before.index.priorities.highest, before.index.counters[r.SAMPLED]
        if not self._apply_deltas(newest.header["base"], newest.header["number"]):
            store.state = load(store.objects)
            if store.state.uid != before.uid:
                store.cache, ids, priorities = HotCache(store.cache.budget), ids[:0], priorities[:0]
        state = store.state
        state.drawer, highest, sampled = own
        state.index.counters[r.SAMPLED] = max(sampled, state.index.counters[r.SAMPLED])
        state.config = replace(state.config, sampler=self._sampler or state.config.sampler)
        if len(ids):
            state.index.priorities.update(ids, priorities)
            state.index.priorities.highest = max(highest, state.index.priorities.highest)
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


def _own_priorities(state: State) -> tuple[Array, Array]:
    table = state.index.priorities.table
    positions = np.flatnonzero(table.dirty[: table.count]) if table else np.zeros(0, np.int64)
    return state.index.describe(positions).ids, state.index.priorities.read(positions)
