"""How a reader loads a store that a writer may be changing, and catches up with it."""

from dataclasses import replace

import numpy as np

from diskreplay.backends.backend import Backend, MissingObject
from diskreplay.errors import UsageError
from diskreplay.index import persistence
from diskreplay.index import records as r
from diskreplay.index.index import Index
from diskreplay.options import SamplerOption
from diskreplay.storage.commit import Commit, blaming
from diskreplay.storage.log import Log
from diskreplay.store.checkpoints import known_checkpoint
from diskreplay.store.state import State


def load(backend: Backend, checkpoint: str | None = None) -> State:
    log = Log(backend)

    def read(number: int) -> State:
        state = State.load(log, number)
        if checkpoint is None:
            return state
        entry = state.checkpoints[known_checkpoint(state.checkpoints, checkpoint)]
        return State.load(log, entry["commit"])

    return log.at_newest(read)


def require_pinned(backend: Backend, state: State, checkpoint: str) -> None:
    """A reader of a checkpoint has missed a file. That is damage only if it is still pinned."""
    entries = load(backend).checkpoints
    if all(entry["commit"] != state.number for entry in entries.values()):
        fate = "replaced" if checkpoint in entries else "deleted"
        raise UsageError(
            f"the writer of {backend.url} has {fate} checkpoint {checkpoint!r} since this buffer "
            "opened it, and freed its files. The store is intact: open it again, or read a "
            "checkpoint whose name the writer does not reuse"
        ) from None


def catch_up(backend: Backend, before: State, sampler: SamplerOption | None) -> State | None:
    """The state at the newest commit, or None if `before` is there. It may be `before` itself.

    It keeps what is the reader's own: its generator, its sampler and the priorities that it set.
    """
    log = Log(backend)
    newest = log.at_newest(log.header)
    if newest.digest == before.digest:
        return None
    state, draws, sampled = before, before.draws, before.index.counters[r.SAMPLED]
    own: _OwnPriorities | None = None
    while True:
        with blaming(newest):
            commits = _commits_to(log, state, newest)
            # Commits leave the reader's priorities alone unless the writer has some too.
            are_replaced = not commits or "priorities" in newest.header["index"]["tables"]
        if are_replaced:
            own = own or _OwnPriorities(before)
        if commits:
            state.follow(iter(commits))
        else:
            state = load(backend)
        state.draws = draws
        state.index.counters[r.SAMPLED] = max(sampled, state.index.counters[r.SAMPLED])
        state.config = replace(state.config, sampler=sampler or state.config.sampler)
        try:
            if own and state.uid == before.uid:
                own.restore(state.index)
            _hold_prioritized_steps(state.index)
            return state
        except MissingObject:  # The writer has already replaced a page that this needs.
            if (newest := log.at_newest(log.header)).digest == state.digest:
                raise


def _commits_to(log: Log, state: State, newest: Commit) -> list[Commit]:
    """The commits that lead from the state to the newest one. None do if it must be loaded anew.

    A paged state goes on through a later snapshot of the same writer, and so keeps its pages.
    """
    header, steps = newest.header, state.index.steps
    first = state.number + 1 if header["base"] == state.base else header["base"]
    is_ours = header.get("session") == state.session and steps.directory.files
    if header["number"] <= state.number or not (header["base"] == state.base or is_ours):
        return []
    if persistence.generation_of(newest, steps.name) != steps.generation:
        return []
    try:
        commits = list(log.read(first, header["number"]))
        for commit in commits:  # The state must not be left halfway by a damaged one.
            commit.verify()
    except MissingObject:
        return []
    return commits if commits[0].is_snapshot or commits[0].header["parent"] == state.digest else []


def _hold_prioritized_steps(index: Index) -> None:
    """Keep the ids of the steps that have a reader's own priorities, as their files may go."""
    if (table := index.priorities.table) and not index.priorities.is_stored:
        index.steps.load_like(table)


class _OwnPriorities:
    """Those that a reader has set, by id."""

    def __init__(self, state: State) -> None:
        index, table = state.index, state.index.priorities.table
        positions = table.changed() if table else np.zeros(0, np.int64)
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
