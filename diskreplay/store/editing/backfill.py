"""Computing the values of a new field for the steps that a store already has."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from diskreplay.batch import Array, Episode
from diskreplay.codecs.frames import Frame
from diskreplay.codecs.lossy import LossyCodec
from diskreplay.codecs.settings import MAX_GROUP
from diskreplay.errors import SchemaError, UsageError
from diskreplay.index.table import Table, in_blocks
from diskreplay.sampling.reading import Fields
from diskreplay.schema.casts import column_length
from diskreplay.schema.field import Field, held_bytes, is_lossy, item_bytes, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import ragged
from diskreplay.storage.array import plan_array
from diskreplay.storage.catalog import Segment
from diskreplay.storage.shard import encode_shard
from diskreplay.storage.spool import Spool
from diskreplay.store.population import StorePopulation
from diskreplay.store.state import State
from diskreplay.store.store import Store

Function = Callable[[Episode], Any]

_MEASURED_BYTES = 2**24


class Backfill:
    """The live steps must not change meanwhile. A step's *place* is its position from the head."""

    def __init__(self, store: Store, state: State, call: str) -> None:
        self._store, self._state, self._index, self._call = store, state, state.index, call
        self._head, self._extent = state.index.head, self._now()

    def require_unchanged(self) -> None:
        if self._now() != self._extent:
            raise UsageError(f"nothing may add or remove steps or fields while {self._call} runs")

    def spool(self, field: Field) -> Spool:
        return Spool(self._index.scratch.folder, field, self._index.steps.count - self._head)

    def results(
        self, name: str, function: Function, wanted: Fields, extra: int
    ) -> Iterator[tuple[Array, Any]]:
        """Each episode's places, and what a function gives for it: `extra` rows more than those."""
        store, index = self._store, self._index
        with store.reading():
            population = StorePopulation(store, self._state)
            episode_ids = index.episode_records()["id"]  # Those of spent steps too.
        for episode_id in episode_ids[:, None]:
            with store.reading():
                episode = population.look_up_episode(
                    index.find_episodes(episode_id)[0], wanted, True
                )
            if extra and len(episode.gaps):
                raise UsageError(
                    f"episode {episode.id} has lost steps, so T + 1 rows cannot give "
                    f"next_{name}; trim or delete it first"
                )
            ids, values = episode.ids.copy(), function(episode)
            if column_length(name, values) != len(ids) + extra:
                raise SchemaError(
                    f"field {name!r} got {len(values)} values for the {len(ids)} steps of episode "
                    f"{episode_id[0]}" + ", and needs one more, for the last next_obs" * extra
                )
            with store.reading():
                self.require_unchanged()
                places = index.find(ids) - self._head
            yield places, values

    def compute(
        self,
        schema: Schema,
        name: str,
        function: Function,
        wanted: Fields,
        own: Spool,
        after: Spool,
    ) -> None:
        """`after` gets the values of `next_obs`, for a field that has them."""
        extra = int(name in schema.successors)
        for places, values in self.results(name, function, wanted, extra):
            column = schema.cast_field(name, values)
            if codec := schema.lossy.get(name):
                with self._store.reading():
                    rows = self._index.describe(places + self._head).refs // 2
                column = _encoded(codec, column, np.append(rows, rows[-1:] + 1)[: len(column)])
            own.put(places, column[: len(places)])
            if extra:
                after.put(places, column[1:])

    def rows_of(
        self, segment: Segment, field: Field, own: Spool, after: Spool, paired: bool
    ) -> Array:
        """A field's rows in a segment. A step's `next_obs` is in the row after it."""
        positions = self._state.segment_positions(segment)
        at = self._index.describe(positions).refs // 2 % self._state.catalog.segment_rows
        if varies(field) or is_lossy(field):
            rows = np.empty(segment.rows, object)
            rows.fill(ragged.blank_value(field) if varies(field) else None)
        else:
            rows = self._index.scratch.array((segment.rows, *field.shape), field.dtype)

        def copy(part: slice) -> None:
            places = positions[part] - self._head
            if paired:
                rows[at[part] + 1] = after.get(places)
            rows[at[part]] = own.get(places)

        in_blocks(len(positions), item_bytes(field), copy)
        return rows

    def filled_with(self, schema: Schema, name: str) -> Array:
        """A field's constant fill, for each place."""
        return schema.filled(name, self._index.steps.count - self._head)

    def fill(self, table: Table, values: Array) -> None:
        """Give a mutable field a value for each place, all or none."""
        live = self._index.live_positions()
        values = self._state.vocabulary.codes(values) if values.dtype == object else values
        table.load_range(self._head)
        table.dirty.add(live)
        table.span(self._head, table.count)[:] = values
        self._state.touched = None  # They all are.
        self._state.edits += 1

    def block_sizes(self, ends: list[int], schema: Schema, name: str, own: Spool) -> list[int]:
        """What a field takes for the steps below each of some ids, wherever their rows are."""
        field, index, sizes, start = schema.fields[name], self._index, [], 0
        for end in ends:
            places = index.live_positions(start, start := index.position_from(end)) - self._head
            parts = np.array_split(places, len(places) * held_bytes([field]) // _MEASURED_BYTES + 1)
            sizes.append(sum(_stored_size(field, own.get(part)) for part in parts if len(part)))
        return sizes

    def _now(self) -> tuple[object, ...]:
        state = self._state
        return state.index.next_id, len(state.index), state.index.layout, state.schema


def _stored_size(field: Field, column: Array) -> int:
    if is_lossy(field):
        return sum(len(frame.packet) for frame in column)
    rows = ragged.pack(field, column)[0] if varies(field) else column
    spec = plan_array("", rows, field.compression, 1 << len(rows).bit_length())
    return (encode_shard(spec, rows)[1] if rows.nbytes else 0) + 16 * len(column) * varies(field)


def _encoded(codec: LossyCodec, column: Array, rows: Array) -> Array:
    """Frames in groups that each lie within one chunk, given the rows that they will have."""
    starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (rows % codec.group == 0)).tolist()
    result = column.copy()
    for start, stop in pairwise([*starts, len(rows)]):
        given, previous = [at for at in range(start, stop) if column[at].pixels is not None], None
        packets = codec.encode_group([column[at].pixels for at in given]) if given else []
        for at, packet in zip(given, packets, strict=True):
            result[at] = previous = Frame(None, packet, previous, int(rows[at]) % MAX_GROUP)
    return result
