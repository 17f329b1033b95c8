"""Opening a store: creating it, resuming it, rewinding it, or only reading it."""

import gc
import secrets
from dataclasses import replace

from diskreplay.backends.backend import COMMITS, FOLDER, Backend
from diskreplay.backends.registry import open_backend
from diskreplay.errors import CorruptionError, UsageError
from diskreplay.kernels.rng import derive_seed
from diskreplay.storage.log import Log, Note
from diskreplay.storage.pages import Shelf
from diskreplay.store import checkpoints, follower, frozen, interruptions, zarr_metadata
from diskreplay.store.config import Config, Request
from diskreplay.store.rewind import rewound
from diskreplay.store.state import State, Touched
from diskreplay.store.store import Store
from diskreplay.store.writing.committer import Kind
from diskreplay.store.writing.encoder import warm_up


def open_store(request: Request, copy_seed: int = 0) -> Store:
    backend = open_backend(request.url, request.storage_options, request.cache_dir)
    if request.mode == "r":
        _find_store(backend, may_create=False)
        if request.missing_ok and request.checkpoint not in follower.load(backend).checkpoints:
            request = replace(request, checkpoint=None)
        return Store(backend, _reader_state(backend, request), request, copy_seed)
    if _check_mode(backend, request) is None:  # Before locking, which writes.
        request.config.require_compatible()
    warm_up(request.config)
    if backend.is_local and backend.writer():
        gc.collect()  # The writer may be a dropped buffer that only a reference cycle keeps.
    backend.lock()
    try:
        return start_writer(backend, request, _check_mode(backend, request))
    except BaseException:
        backend.unlock()
        raise


def _reader_state(backend: Backend, request: Request) -> State:
    if request.frozen:
        state = frozen.thaw(backend, request.frozen)
    else:
        state = follower.load(backend, request.checkpoint)
    state.config = state.config.reopened(request.config, state.schema)
    if request.seed is not None or request.checkpoint is None:
        state.draws = state.draws.reseeded(derive_seed(_seed(request), 1))
    return state


def _check_mode(backend: Backend, request: Request) -> int | None:
    newest = _find_store(backend, may_create=request.checkpoint is None or request.missing_ok)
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


def start_writer(backend: Backend, request: Request, newest: int | None) -> Store:
    """The caller holds the lock."""
    log = Log(backend)
    if newest is None:
        state = State(
            backend.scratch, request.config.with_defaults(), _seed(request), Shelf(backend)
        )
    else:
        state = _load_to_write(log, newest)
    capacity = state.config.capacity
    if request.limit and capacity and request.limit.min_size > capacity:
        raise UsageError(f"min_size={request.limit.min_size} is never reached at {capacity=}")
    if request.missing_ok and request.checkpoint not in state.checkpoints:
        request = replace(request, checkpoint=None)
    if request.checkpoint is not None:
        name = checkpoints.known_checkpoint(state.checkpoints, request.checkpoint)
        target = _load_to_write(log, state.checkpoints[name]["commit"], state.shelf)
        state = rewound(log, state, target, name)
    stored_max_bytes = state.config.max_bytes
    interruptions.take_over(state, is_rewound=request.checkpoint is not None)
    _resume(state, state.config.reopened(request.config, state.schema))
    # On a bucket the last writer may only be paused. Taking its next commit number stops it.
    state.is_dirty |= not backend.is_local
    # The next commit is the whole upgrade: older releases refuse a store by its newest commit.
    state.is_dirty |= state.format < state.next_format
    state.session = secrets.token_hex(8)
    store = Store(backend, state, request, 0)
    committer = store.require_writer().committer
    if (blocks := store.require_writer().blocks) and state.config.max_bytes != stored_max_bytes:
        with store.changing():
            blocks.fit()

    # Only a writer that did not close leaves orphans, which in a large store are slow to find.
    is_tidy = request.checkpoint is None and _is_large(state) and log.note() == (newest, True)
    if is_tidy:
        log.leave_note(Note(state.number, is_closed=False))

    def clean_up() -> None:
        if not is_tidy:
            checkpoints.sweep_orphans(backend, state)
            committer.collect_commits()

    if backend.is_local and request.checkpoint is None:  # On a full disk, this makes room.
        clean_up()
    if request.checkpoint is not None:
        zarr_metadata.mark_stale(backend)
    is_new_chain = newest is None or request.checkpoint is not None
    committer.commit(Kind.SNAPSHOT if is_new_chain else Kind.LIGHTER)
    if state.number != newest:
        clean_up()
    elif (note := log.note()) is None or note.number != newest:
        log.leave_note(Note(state.number, is_closed=False))
    if request.flush_every is not None:
        committer.flush_regularly(request.flush_every)
    return store


def _load_to_write(log: Log, number: int, shelf: Shelf | None = None) -> State:
    state = State.load(log, number, shelf)
    state.touched = Touched(state.lineage, state.edits, set())
    return state


def _is_large(state: State) -> bool:
    return any(directory.files for directory in state.directories())


def _resume(state: State, config: Config) -> None:
    has_taken_back = state.recent_uses.take_back()
    if config.max_uses != state.config.max_uses:  # Uses count from when the limit is set.
        state.index.forget_uses()
    state.is_dirty, state.config = has_taken_back or config != state.config, config
    if state.schema and not state.schema.successors:
        # Nothing could show whether the next step continues an episode.
        state.index.cut(state.index.open_streams())
        interruptions.mark_cut(state)


def _seed(request: Request) -> int:
    return secrets.randbits(64) if request.seed is None else request.seed
