"""An open store: the one owner of its state."""

import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from diskreplay.backends.backend import Backend, MissingObject
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index.records import COUNTERS
from diskreplay.kernels.rng import derive_seed
from diskreplay.kernels.signals import Guard, Shield
from diskreplay.options import Request
from diskreplay.sampling.quota import Quota
from diskreplay.schema.field import item_bytes, varies
from diskreplay.schema.schema import Columns
from diskreplay.storage.cache import HotCache
from diskreplay.storage.log import Log
from diskreplay.storage.reader import RowReader
from diskreplay.store import follower
from diskreplay.store.checkpoints import pinned_segments
from diskreplay.store.connectors import Chain
from diskreplay.store.faults import Faults
from diskreplay.store.limiter import Limiter
from diskreplay.store.state import State
from diskreplay.store.writer import Writer

Result = TypeVar("Result")

Block = Callable[[], AbstractContextManager[State]]

_TOTALS = "added", "evicted", "deleted", "sampled"


class Store:
    """The state is reached only through `reading` and `changing`, which may nest.

    Attributes:
        reading: `with store.reading() as state` takes the lock, holds signal handlers back, and
            gives the state with every step added.
        changing: the same, and the next commit is due if the block succeeds.
        undelivered: the ids that draws have reserved, if there is a limit that they count against.
        copy_seed: 0 in the store that was opened, and tells its pickled and forked copies apart.
        writer: None in a reader, and once closed.
        servers: those that feed it. They are closed before it is.
        lock: for the few callers that keep other threads out across several blocks.
    """

    def __init__(self, backend: Backend, state: State, request: Request, copy_seed: int) -> None:
        self.backend, self.log, self.request = backend, Log(backend), request
        self.copy_seed = copy_seed
        self.lock, self.faults, self.chain = threading.RLock(), Faults(), Chain()
        self.is_writable, self.is_closed = request.mode != "r", False
        # A writer's tail has the other half of the budget.
        self.cache = HotCache(request.cache_bytes // (2 if self.is_writable else 1))
        self._state = state
        self.reading: Block = Guard(self.lock, Shield(), self._settle)
        self.changing: Block = Guard(self.lock, self.faults.shield, self._settle)
        self.undelivered: WeakKeyDictionary[object, Array] = WeakKeyDictionary()
        self._has_news = False  # Since the last `refresh`.
        self._rows: RowReader | None = None
        self._rows_serve: tuple[object, ...] = ()
        self._decoded_earlier = 0
        # By schema, segment and its live steps.
        self._varying_bytes: dict[tuple[object, int, int], int] = {}
        most = state.config.max_uses
        self.quota = Quota(state.index, most) if most and self.is_writable else None
        limit = request.limit if self.is_writable else None
        self.limiter = Limiter(self, state, limit) if limit else None
        self.servers: list[Any] = []
        self.chain.keeps_snapshots = self.is_writable and request.flush_every is not None
        self.writer = Writer(self, state) if self.is_writable else None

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

    def require_pinned(self) -> None:
        """After missing an object, raise if that is because our checkpoint has gone."""
        if not self.is_writable and self.request.checkpoint is not None:
            follower.require_pinned(self.backend, self._state, self.request.checkpoint)

    def refuse_inside_a_call(self, call: str) -> None:
        if self.is_inside_a_call():
            raise UsageError(
                f"a connector, or any function that the buffer calls, cannot {call} in the middle "
                "of that call; do it afterwards"
            )

    def is_inside_a_call(self) -> bool:
        return self.lock._is_owned()  # type: ignore[attr-defined]  # noqa: SLF001

    def require_writer(self) -> Writer:
        if (writer := self.writer) is not None:
            return writer
        if self.is_writable:
            raise self._closed()
        why = "a pickled or forked copy" if self.copy_seed else "opened with mode='r'"
        raise UsageError(f"this buffer only reads {self.backend.url}: it is {why}")

    def seed_for_copies(self) -> int:
        """Takes no lock, as a forked child may find it held by a thread that it does not have."""
        return derive_seed(self._state.draws.seed, int(self._state.draws.generator[0]))

    # For callers inside a block

    def rows(self) -> RowReader:
        """The reader of stored fields, ready for a read."""
        state = self._state
        serve = state.catalog, state.schema, state.tail, len(state.catalog.specs)
        if self._rows is None or serve != self._rows_serve:
            schema = state.require_schema()
            assert state.tail is not None
            self._decoded_earlier = self._chunks_decoded()
            self._rows = RowReader(self.backend, state.catalog, schema, state.tail, self.cache)
            self._rows_serve = serve
        if not self.backend.is_local:
            self._rows.release_revoked()
        return self._rows

    def read_columns(self, names: list[str], positions: Array, hot: bool = False) -> Columns:
        """Flat columns of live steps, in which ragged values are still objects."""
        rows, mutable = self.rows(), self._state.index.mutable
        refs = self.refs([name for name in names if name not in mutable], positions)
        values = rows.read_hot(refs) if hot else rows.read(refs)
        return values | {name: mutable[name].read(positions) for name in names if name in mutable}

    def refs(self, names: list[str], positions: Array) -> dict[str, Array]:
        own, schema = self._state.index.describe(positions).refs, self._state.require_schema()
        return {name: own | 1 if name in schema.predecessors else own for name in names}

    def read_encoded(self, names: list[str], positions: Array, lossy: Collection[str]) -> Columns:
        """Columns to be stored again. The `lossy` ones come as frames, so that no pixel changes."""
        columns = self.read_columns([name for name in names if name not in lossy], positions)
        return {n: self.read_frames(n, positions) if n in lossy else columns[n] for n in names}

    def read_frames(self, name: str, positions: Array) -> Array:
        return self.rows().read_frames(name, self.refs([name], positions)[name])

    def note_draw(self, positions: Array) -> None:
        """A writer has counted a draw. Its steps leave if they have no use left."""
        self.chain.take_snapshots(self.chain.on_sample)
        if self.limiter:
            self.limiter.note_draw()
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
            "steps": counts["live"],
            "episodes": counts["live_episodes"],
            **{name: counts[name] for name in _TOTALS},
            "uses_at_eviction": counts["uses_at_eviction"] / max(counts["evicted"], 1),
            "bytes": sum(self.backend.list().values()),
            "pinned_bytes": sum(state.catalog.segments[n].size for n in only_pinned),
            "raw_bytes": self._raw_bytes(state),
            "index_bytes": state.index.scratch.size(on_disk=False),
            "scratch_bytes": state.index.scratch.size(on_disk=True) + spilled,
            "cache_bytes": self.cache.size,
            "cache_hits": self.cache.hits,
            "cache_misses": self.cache.misses,
            "chunks_decoded": self._chunks_decoded(),
        }

    def resize_cache(self, budget: int) -> None:
        self.cache, self._rows_serve = HotCache(budget), ()

    def release_unlisted(self) -> None:
        """Unmap the shards that have left the catalog, so that their space comes back."""
        if self._rows:
            self._rows.release_unlisted()

    # Whole calls

    def counters(self) -> dict[str, int]:
        """The index's counters by name. Unlike `stats`, this lists no files."""
        return self.run(_counters)

    def refresh(self) -> bool:
        with self.reading():
            self._catch_up()
            has_news, self._has_news = self._has_news, False
            return has_news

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
                if not self.is_closed:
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
        elif self.is_closed:
            raise self._closed()
        return self._state

    def _closed(self) -> UsageError:
        return UsageError(f"the buffer for {self.backend.url} is closed")

    def _shut(self) -> None:
        """Let go of memory and maps, and refuse every later call."""
        self.is_closed, self.writer, self.quota = True, None, None
        self._state.draws.pool = None
        self._state = State(None, self._state.config)
        self.cache, self._rows, self._rows_serve = HotCache(0), None, ()

    def _catch_up(self) -> bool:
        """In a reader, move on to the newest commit. True if there was a newer one."""
        if self.is_writable or self.request.checkpoint is not None:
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
            if after is not before:
                self._varying_bytes = {}
            if after.uid != before.uid:
                self.resize_cache(self.cache.budget)
            self.release_unlisted()
            self.chain.follow(after.connectors)
        return True

    def _raw_bytes(self, state: State) -> int:
        """Ragged and text values are measured once for each segment, while it loses no step."""
        fields = state.schema.fields if state.schema else {}
        names = [name for name, field in fields.items() if varies(field)]
        total = len(state.index) * sum(item_bytes(f) for f in fields.values() if not varies(f))

        def measure(positions: Array) -> int:
            return sum(map(self.rows().value_bytes, names, self.refs(names, positions).values()))

        if not names:
            return total
        known, segments = self._varying_bytes, state.catalog.segments
        keys = [(state.schema, *each) for each in state.live_segments().items()]
        self._varying_bytes = {
            key: known.get(key) or measure(state.segment_positions(segments[key[1]]))
            for key in keys
        }
        return total + sum(self._varying_bytes.values()) + measure(state.tail_positions())

    def _chunks_decoded(self) -> int:
        return self._decoded_earlier + (self._rows.chunks_decoded if self._rows else 0)


def _counters(state: State) -> dict[str, int]:
    return dict(zip(COUNTERS, state.index.counters.tolist(), strict=True))
