"""An open store: the one owner of its state."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from diskreplay.backends.backend import Backend, MissingObject
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index.records import COUNTERS
from diskreplay.kernels.rng import derive_seed
from diskreplay.sampling.quota import Quota
from diskreplay.storage.log import Log
from diskreplay.store import follower, frozen, interruptions
from diskreplay.store.access import Access
from diskreplay.store.checkpoints import pinned_segments
from diskreplay.store.config import Request
from diskreplay.store.connectors import Chain
from diskreplay.store.state import State
from diskreplay.store.values import Values
from diskreplay.store.writing.limiter import Limiter
from diskreplay.store.writing.writer import Writer

Result = TypeVar("Result")

_TOTALS = "added", "evicted", "deleted", "sampled"


class Store:
    """It puts the parts together, and none of them knows it.

    Attributes:
        reading, changing, lock, faults: those of its `access`.
        undelivered: the ids that draws have reserved, if there is a limit that they count against.
        copy_seed: 0 in the store that was opened, and tells its pickled and forked copies apart.
        writer: None in a reader, and once closed.
        servers: those that feed it. They are closed before it is.
    """

    def __init__(self, backend: Backend, state: State, request: Request, copy_seed: int) -> None:
        self.backend, self.log, self.request = backend, Log(backend), request
        self.copy_seed = copy_seed
        self.is_writable, self.chain = request.mode != "r", Chain()
        self._state, self._has_news = state, False  # Since the last `refresh`.
        self.access = access = Access(backend.url, self._settle)
        self.reading, self.changing = access.reading, access.changing
        self.lock, self.faults = access.lock, access.faults
        # A writer's tail has the other half of the budget.
        self.values = Values(backend, state, request.cache_bytes // (2 if self.is_writable else 1))
        self.undelivered: WeakKeyDictionary[object, Array] = WeakKeyDictionary()
        self.servers: list[Any] = []
        self.quota: Quota | None = None
        self.limiter: Limiter | None = None
        self.writer: Writer | None = None
        if self.is_writable:
            if most := state.config.max_uses:
                self.quota = Quota(state.index, most)
            if request.limit:
                self.limiter = Limiter(access, state, request.limit, self.undelivered)
            self.chain.keeps_snapshots = request.flush_every is not None
            self.writer = Writer(
                access, backend, state, self.values, self.chain, self.limiter, request.cache_bytes
            )

    def run(self, read: Callable[[State], Result]) -> Result:
        """Call `read` in a `reading` block. A reader that misses an object catches up and tries
        again, as the writer may have evicted it."""
        with self.reading() as state:
            while True:
                try:
                    return read(state)
                except MissingObject:
                    self.require_pinned()
                    if not self._catch_up():
                        raise
                    state = self._state

    def interrupted_episodes(self) -> list[int]:
        """The ids of those that a crash left open, while no writer could go on with them."""
        if self.is_writable or self.request.checkpoint is not None:
            return []
        number, ids = self.run(lambda s: (s.number, sorted(interruptions.still_open(s))))
        # A writer that has closed since this state was read did not crash.
        return [] if not ids or self.backend.writer() or self.log.newest() != number else ids

    def require_pinned(self) -> None:
        """After missing an object, raise if that is because our checkpoint has gone."""
        if self.request.frozen:
            frozen.require_kept(self.log, self.request.frozen)
        elif not self.is_writable and self.request.checkpoint is not None:
            follower.require_pinned(self.backend, self._state, self.request.checkpoint)

    def require_writer(self) -> Writer:
        if (writer := self.writer) is not None:
            return writer
        if self.is_writable:
            self.access.require_open()
        why = "a pickled or forked copy" if self.copy_seed else "opened with mode='r'"
        raise UsageError(f"this buffer only reads {self.backend.url}: it is {why}")

    def seed_for_copies(self) -> int:
        """Takes no lock, as a forked child may find it held by a thread that it does not have."""
        return derive_seed(self._state.draws.seed, int(self._state.draws.generator[0]))

    # For callers inside a block

    def note_draw(self, positions: Array) -> None:
        """A writer has counted a draw. Its steps leave if they have no use left."""
        self.chain.take_snapshots(self.chain.on_sample)
        if self.quota is not None:
            with self.changing() as state:
                state.remove_used_up(positions[positions >= 0])

    def stats(self, state: State) -> dict[str, float]:
        counts, only_pinned = (
            _counters(state),
            pinned_segments(state) - state.live_segments().keys(),
        )
        spilled = state.tail.spilled_bytes if state.tail else 0
        return {
            "steps": state.recent_uses.unspent,
            "episodes": state.recent_uses.unspent_episodes,
            **{name: counts[name] for name in _TOTALS},
            "uses_at_eviction": counts["uses_at_eviction"] / max(counts["evicted"], 1),
            "bytes": sum(self.backend.list().values()),
            "pinned_bytes": sum(state.catalog.segments[n].size for n in only_pinned),
            "raw_bytes": self.values.raw_bytes(),
            "index_bytes": state.index.scratch.size(on_disk=False),
            "scratch_bytes": state.index.scratch.size(on_disk=True) + spilled,
            "cache_bytes": self.values.cache.size + self.values.cache.listings.item(0),
            "cache_hits": self.values.cache.hits,
            "cache_misses": self.values.cache.misses,
            "chunks_decoded": self.values.chunks_decoded,
        }

    # Whole calls

    def counters(self) -> dict[str, int]:
        """The index's counters by name. Unlike `stats`, this lists no files."""
        return self.run(_counters)

    def refresh(self) -> bool:
        with self.reading():
            self._catch_up()
            has_news, self._has_news = self._has_news, False
            return has_news

    def freeze(self) -> frozen.Frozen:
        """Its last commit, as a reader's `Request` takes it. A reader may have to catch up."""
        if self.is_writable:
            return self.log.at_newest(partial(frozen.freeze, self.log))
        return self.request.frozen or self.run(lambda state: frozen.freeze(self.log, state.number))

    def flush(self) -> None:
        if self.is_writable:
            self.require_writer().committer.flush()

    def close(self, commit: bool = True) -> None:
        """Let go of the store, even if committing fails. Without `commit`, it stays as its last
        commit has it."""
        with self.faults.shield:
            for server in list(self.servers):
                server.close()
            writer = self.writer
            if writer is None:
                with self.lock:
                    self._shut()
                return
            with writer.committer.stopped():
                if not self.access.is_closed:
                    try:
                        writer.finish() if commit else writer.committer.discard()
                    finally:
                        writer.stop()
                        self._shut()
                        self.backend.unlock()

    def _settle(self) -> State:
        if self.writer is not None:
            if self.writer.pending or self.writer.deferred:
                self.writer.enter_pending()
        elif self.access.is_closed:
            self.access.require_open()
        return self._state

    def _shut(self) -> None:
        """Let go of memory and maps, and refuse every later call."""
        self.access.is_closed, self.writer, self.quota = True, None, None
        self._state.draws.pool, self._state.views.is_closed = None, True
        self._state = State(None, self._state.config)
        self.values.close(self._state)

    def _catch_up(self) -> bool:
        """In a reader, move on to the newest commit. True if there was a newer one."""
        if self.is_writable or self.request.checkpoint is not None or self.request.frozen:
            return False
        before = self._state
        with self.faults.shield:
            try:
                after = follower.catch_up(self.backend, before, self.request.config.sampler)
            finally:
                if before.is_torn:
                    self._shut()
            if after is None:
                return False
            self._state, self._has_news = after, True
            self.values.follow(after)
            self.chain.follow(after.connectors)
        return True


def _counters(state: State) -> dict[str, int]:
    return dict(zip(COUNTERS, state.index.counters.tolist(), strict=True))
