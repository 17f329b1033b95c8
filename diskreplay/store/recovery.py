"""Opening a store: creating it, resuming it, rewinding it, or only reading it."""

import gc
import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diskreplay.backends.backend import COMMITS, FOLDER, Backend
from diskreplay.backends.registry import open_backend
from diskreplay.errors import CorruptionError, UsageError
from diskreplay.index import records as r
from diskreplay.native.rng import derive_seed
from diskreplay.storage.log import Log, Note
from diskreplay.store import checkpoints, edits, follower
from diskreplay.store.config import Config
from diskreplay.store.follower import Follower
from diskreplay.store.state import State
from diskreplay.store.store import Store
from diskreplay.store.writer import Writer


@dataclass(frozen=True)
class Request:
    """The checked arguments of `open`."""

    url: str = field(repr=False)
    mode: str
    config: Config
    seed: int | None
    cache_bytes: int
    cache_dir: str | None
    flush_every: float | None
    checkpoint: str | None
    storage_options: dict[str, Any] = field(repr=False)


def open_reader(request: Request) -> tuple[Store, Follower]:
    backend = open_backend(request.url, request.storage_options, request.cache_dir)
    _find_store(backend, may_create=False)
    state = follower.load(backend, request.checkpoint)
    state.config = state.config.reopened(request.config, state.schema)
    if request.seed is not None or request.checkpoint is None:
        state.drawer = state.drawer.reseeded(derive_seed(_seed(request), 1))
    store = Store(backend, state, request.cache_bytes, writable=False)
    return store, Follower(store, request.config.sampler, request.checkpoint is not None)


def open_writer(request: Request) -> tuple[Store, Writer]:
    backend = open_backend(request.url, request.storage_options, request.cache_dir)
    _check_mode(backend, request)  # Before locking, which writes.
    if backend.is_local and backend.writer():
        gc.collect()  # The writer may be a dropped buffer that only a reference cycle keeps.
    backend.lock()
    try:
        store, writer = _start(backend, request, _check_mode(backend, request))
    except BaseException:
        backend.unlock()
        raise
    if request.flush_every is not None:
        writer.flush_regularly(request.flush_every)
    return store, writer


def _check_mode(backend: Backend, request: Request) -> int | None:
    newest = _find_store(backend, may_create=request.checkpoint is None)
    if newest is not None and request.mode == "x":
        raise UsageError(f"{backend.url} is already a store; mode 'a' resumes it")
    return newest


def _find_store(backend: Backend, may_create: bool) -> int | None:
    log = Log(backend)
    newest = log.newest()
    if newest is None and not backend.is_empty(but=FOLDER):
        newest = log.newest()  # Another process may have just created it.
        if newest is None and backend.list(FOLDER):
            raise CorruptionError(f"the commits in {backend.url}/{COMMITS} are missing")
        if newest is None:
            raise UsageError(f"{backend.url} is not empty, and is not a diskreplay store")
    return newest if may_create or newest is not None else log.require_newest()


def _start(backend: Backend, request: Request, newest: int | None) -> tuple[Store, Writer]:
    log = Log(backend)
    if newest is None:
        state = State(backend.scratch, request.config.with_defaults(), _seed(request))
    else:
        state = State.load(log, newest, backend.scratch, share=False)
        if request.checkpoint is not None:
            state = _rewound(log, state, request.checkpoint)
    store = Store(backend, state, request.cache_bytes, writable=True)
    _resume(store, state.config.reopened(request.config, state.schema))
    # On a bucket the last writer may only be paused. Taking its next commit number stops it.
    store.changed |= not backend.is_local
    writer = Writer(store)
    if backend.is_local and request.checkpoint is None:  # On a full disk, this makes room.
        _clean_up(store, writer)
    writer.committer.commit(snapshot=newest is None or request.checkpoint is not None)
    if state.number != newest:
        _clean_up(store, writer)
    elif (note := log.note()) is None or note.number != newest:
        log.leave_note(Note(state.number, is_closed=False))
    return store, writer


def _clean_up(store: Store, writer: Writer) -> None:
    checkpoints.sweep_orphans(store.backend, store.state)
    writer.committer.collect_commits(checkpoints.pinned_chains(store.state))


def _resume(store: Store, config: Config) -> None:
    state, index = store.state, store.state.index
    store.changed, fewer_uses = config != state.config, config.max_uses != state.config.max_uses
    state.config = config
    if fewer_uses:
        edits.remove_used_up(store, index.live_positions())
    if state.schema and not state.schema.successors:
        # Nothing could show whether the next step continues an episode.
        for owner in np.flatnonzero(index.streams.data["ended"][: index.streams.count] == r.OPEN):
            index.cut(int(owner))


def _rewound(log: Log, head: State, name: str) -> State:
    """The checkpoint's state, as the next one after `head`. Ids and shard numbers go on rising."""
    entry = head.checkpoints[checkpoints.known_checkpoint(head.checkpoints, name)]
    state = State.load(log, entry["commit"], head.index.scratch, share=False)
    if missing := state.live_segments().keys() - head.catalog.segments.keys():
        raise log.header(head.number).damaged(f"it has let go of pinned segment {min(missing)}")
    state.catalog, state.checkpoints = head.catalog, head.checkpoints
    state.use_segment_rows(head.catalog.segment_rows)
    leaving = checkpoints.checkpoint_entry(head, head.number, head.base, {"rewound_to": name})
    state.checkpoints[checkpoints.BEFORE_REWIND] = leaving
    if state.schema is None and head.schema is not None:
        state.adopt_schema(head.schema)
    state.index.counters[r.NEXT_ID], state.ids_open = head.index.next_id, head.ids_open
    state.number, state.digest, state.lineage = head.number, head.digest, head.number + 1
    return state


def _seed(request: Request) -> int:
    return secrets.randbits(64) if request.seed is None else request.seed
