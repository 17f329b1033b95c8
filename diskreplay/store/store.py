"""An open store, as readers and the writer both see it."""

import threading
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from diskreplay.backends.backend import Backend
from diskreplay.batch import Array, Episode
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.index import records as r
from diskreplay.index.index import Steps
from diskreplay.native.signals import Shield
from diskreplay.sampling.window import Picks, picks_of
from diskreplay.schema.schema import Columns, Schema
from diskreplay.storage import ragged
from diskreplay.storage.cache import HotCache
from diskreplay.storage.log import Log
from diskreplay.storage.reader import RowReader
from diskreplay.store.connectors import Chain
from diskreplay.store.state import State

_FLAGS_AS_MASK = np.arange(256) & r.LIVE != 0


class Store:
    """Whoever uses any of this holds `lock`.

    Attributes:
        changed: whether there is anything to commit.
        settle: brings the index up to date with the steps added, or raises once closed.
    """

    def __init__(self, backend: Backend, state: State, cache_bytes: int, writable: bool) -> None:
        self.backend = backend
        self.log = Log(backend)
        self.state = state
        self.writable = writable
        self.cache_bytes = cache_bytes
        # A writer's tail has the other half of the budget.
        self.cache = HotCache(cache_bytes // 2 if writable else cache_bytes)
        self.chain = Chain()
        self.lock = threading.RLock()
        self.shield = Shield()
        self.changed = self.closed = False
        self.settle: Callable[[], None] = lambda: None
        self._rows: RowReader | None = None
        self._rows_serve: tuple[Any, ...] = ()
        self._decoded_earlier = 0

    @property
    def schema(self) -> Schema:
        if self.state.schema is None:
            raise NotEnoughData("the store has no steps yet")
        return self.state.schema

    @property
    def chunks_decoded(self) -> int:
        return self._decoded_earlier + (self._rows.chunks_decoded if self._rows else 0)

    def read(self, picks: Picks, hot: bool = False) -> Columns:
        """Flat columns, in which ragged values are still objects."""
        values = self._row_reader().read(picks.refs, hot)
        for name, positions in picks.positions.items():
            values[name] = self.state.index.mutable[name].data.take(positions, axis=0)
            values[name][positions < 0] = 0
        return values

    def read_columns(self, names: list[str], positions: Array, hot: bool = False) -> Columns:
        return self.read(picks_of(self.schema, names, self.state.index.describe(positions)), hot)

    def read_episode(self, record: int, hot: bool = False, fields: Any = None) -> Episode:
        index = self.state.index
        steps = index.describe(index.episode_positions(np.array([record])))
        columns = self.read(picks_of(self.schema, self.schema.select(fields), steps), hot)
        episode = with_steps(as_batch(Episode, self.schema, columns), steps)
        episode._positions = np.cumsum(1 + (steps.flags & r.GAP_BEFORE != 0))
        entry = index.episodes.data[record]
        episode.id, episode.ended = int(entry["id"]), r.ENDINGS[entry["ended"]]
        episode.metadata = self.episode_metadata(episode.id)
        return episode

    def episode_metadata(self, episode_id: int) -> Any:
        return deepcopy(self.state.episode_metadata.get(str(episode_id), {}))

    def replace_cache(self, budget: int) -> None:
        self.cache, self._rows_serve = HotCache(budget), ()

    def release_unlisted(self) -> None:
        if self._rows:
            self._rows.release_unlisted()

    def shut(self) -> None:
        """Let go of memory and maps, and refuse every later call."""

        def refuse() -> None:
            raise UsageError(f"the buffer for {self.backend.url} is closed")

        self.closed, self.settle = True, refuse
        self.state = State(None, self.state.config)
        self.cache, self._rows, self._rows_serve = HotCache(0), None, ()

    def _row_reader(self) -> RowReader:
        state = self.state
        serve = state.catalog, self.schema, state.tail
        if self._rows is None or serve != self._rows_serve:
            assert state.tail is not None
            self._decoded_earlier = self.chunks_decoded
            self._rows = RowReader(self.backend, state.catalog, self.schema, state.tail, self.cache)
            self._rows_serve = serve
        return self._rows


def as_batch(kind: type[Any], schema: Schema, columns: Columns) -> Any:
    """Nest flat columns into a batch, padding the ragged ones."""
    lengths = {}
    for name in schema.ragged:
        if name in columns:
            padded, lengths[name] = ragged.pad(schema.fields[name], columns[name])
            columns = {**columns, name: padded}
    batch = kind(schema.nest(columns))
    batch.lengths = lengths
    return batch


def with_steps(batch: Any, steps: Steps) -> Any:
    batch.ids, batch.episode_ids = steps.ids, steps.episodes
    batch.mask = _FLAGS_AS_MASK.take(steps.flags)
    return batch
