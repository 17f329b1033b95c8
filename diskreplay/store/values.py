"""Reading the values of a store's steps, wherever they are kept."""

from collections.abc import Collection
from typing import TypeVar

from diskreplay.backends.backend import Backend
from diskreplay.batch import Array, Batch
from diskreplay.schema.field import item_bytes, varies
from diskreplay.schema.schema import Columns, Schema
from diskreplay.storage import ragged
from diskreplay.storage.cache import HotCache
from diskreplay.storage.reader import RowReader
from diskreplay.store.state import State

Kind = TypeVar("Kind", bound=Batch)


class Values:
    """It is used inside a block of its store."""

    def __init__(self, backend: Backend, state: State, cache_bytes: int) -> None:
        self._backend, self._state, self.cache = backend, state, HotCache(cache_bytes)
        self._rows: RowReader | None = None
        self._rows_serve: tuple[object, ...] = ()
        self._decoded_earlier = 0
        # By schema, segment and its live steps.
        self._varying_bytes: dict[tuple[object, int, int], int] = {}

    @property
    def chunks_decoded(self) -> int:
        return self._decoded_earlier + (self._rows.chunks_decoded if self._rows else 0)

    def rows(self) -> RowReader:
        """The reader of stored fields, ready for a read."""
        state = self._state
        serve = state.catalog, state.schema, state.tail, len(state.catalog.specs)
        if self._rows is None or serve != self._rows_serve:
            schema = state.require_schema()
            assert state.tail is not None
            self._decoded_earlier = self.chunks_decoded
            self._rows = RowReader(self._backend, state.catalog, schema, state.tail, self.cache)
            self._rows_serve = serve
        if not self._backend.is_local:
            self._rows.release_revoked()
        return self._rows

    def read_columns(self, names: list[str], positions: Array, hot: bool = False) -> Columns:
        """Flat columns of live steps, in which ragged values are still objects."""
        rows, mutable = self.rows(), self._state.index.mutable
        refs = self.refs([name for name in names if name not in mutable], positions)
        values = rows.read_hot(refs) if hot else rows.read(refs)
        values |= {name: mutable[name].read(positions) for name in names if name in mutable}
        for name in self._state.require_schema().coded:
            if name in values:
                values[name] = self._state.vocabulary.texts(values[name])
        return values

    def refs(self, names: list[str], positions: Array) -> dict[str, Array]:
        own, schema = self._state.index.describe(positions).refs, self._state.require_schema()
        return {name: own | 1 if name in schema.predecessors else own for name in names}

    def read_encoded(self, names: list[str], positions: Array, lossy: Collection[str]) -> Columns:
        """Columns to be stored again. The `lossy` ones come as frames, so that no pixel changes."""
        columns = self.read_columns([name for name in names if name not in lossy], positions)
        return {n: self.read_frames(n, positions) if n in lossy else columns[n] for n in names}

    def read_frames(self, name: str, positions: Array) -> Array:
        return self.rows().read_frames(name, self.refs([name], positions)[name])

    def resize_cache(self, budget: int) -> None:
        self.cache, self._rows_serve = HotCache(budget), ()

    def release_unlisted(self) -> None:
        """Unmap the shards that have left the catalog, so that their space comes back."""
        if self._rows:
            self._rows.release_unlisted()

    def follow(self, state: State) -> None:
        """Go on in the state that a reader has caught up to."""
        before, self._state = self._state, state
        if state is not before:
            self._varying_bytes = {}
        if state.uid != before.uid:
            self.resize_cache(self.cache.budget)
        self.release_unlisted()

    def close(self, empty: State) -> None:
        self._state, self._rows, self._rows_serve, self.cache = empty, None, (), HotCache(0)

    def raw_bytes(self) -> int:
        """Ragged and text values are measured once for each segment, while it loses no step."""
        state = self._state
        fields = state.schema.fields if state.schema else {}
        names = [name for name, field in fields.items() if varies(field) and not field.mutable]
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


def as_batch(kind: type[Kind], schema: Schema, columns: Columns) -> Kind:
    """Nest flat columns into a batch, padding the ragged ones."""
    lengths = {}
    for name in schema.ragged:
        if name in columns:
            padded, lengths[name] = ragged.pad(schema.fields[name], columns[name])
            columns = {**columns, name: padded}
    batch = kind(schema.nest(columns))
    batch.lengths = lengths
    return batch
