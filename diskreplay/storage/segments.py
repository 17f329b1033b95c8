"""Writing steps out as the shards of new segments."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import StorageError
from diskreplay.schema.field import varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import ragged
from diskreplay.storage.arrays import ArraySpec, field_path, plan_array
from diskreplay.storage.catalog import Catalog, Segment
from diskreplay.storage.objects import Objects
from diskreplay.storage.shard import Shard, encode_shard

_ATTEMPTS = 8


class Plan(NamedTuple):
    """The steps of one segment, in runs.

    Attributes:
        sources: where each step's values are in the columns to be written.
        rows: each step's row in the segment.
        ends_run: the steps followed by an extra row, which holds their `next_obs`.
    """

    ids: Array
    sources: Array
    rows: Array
    ends_run: Array


class SegmentWriter:
    """Safe to call from any thread: it takes numbers from the catalog, and adds nothing to it."""

    def __init__(self, objects: Objects, catalog: Catalog) -> None:
        self._objects = objects
        self._catalog = catalog
        self._turn = threading.Lock()

    def write(self, schema: Schema, columns: Mapping[str, Array], plan: Plan) -> Segment:
        with self._turn:
            for _ in range(_ATTEMPTS):
                created: list[str] = []
                try:
                    return self._write(schema, columns, plan, created)
                except BaseException as error:
                    with suppress(StorageError):
                        self._objects.delete(created)
                    # A writer that has lost the store may still fill a number. Take the next.
                    if not isinstance(error, FileExistsError):
                        raise
        raise StorageError(f"new shards of {self._objects.url} keep finding their names taken")

    def _write(
        self, schema: Schema, columns: Mapping[str, Array], plan: Plan, created: list[str]
    ) -> Segment:
        number = self._take("", 1)
        count = int(plan.rows[-1]) + 1 + int(plan.ends_run[-1])
        shards: dict[str, list[Shard]] = {}
        for name in schema.stored:
            field, path = schema.fields[name], field_path(name)
            rows, compression = _rows_of(schema, name, columns, plan, count), field.compression
            if varies(field):
                values, lengths = ragged.pack(field, rows)
                spec = self._spec(f"{path}/values", values, compression, None)
                first = self._take(spec.path, -(-len(values) // spec.shard_rows))
                shards[spec.path] = self._create(spec, first, values, created)
                ends = first * spec.shard_rows + np.cumsum(lengths)
                path, rows = f"{path}/offsets", np.stack([ends - lengths, ends], axis=1)
            spec = self._spec(path, rows, compression, self._catalog.segment_rows)
            shards[path] = self._create(spec, number, rows, created)
        ids = plan.ids
        return Segment(number, count, len(ids), int(ids.min()), int(ids.max()), shards)

    def _take(self, counter: str, count: int) -> int:
        first = self._catalog.next_shard.get(counter, 0)
        self._catalog.next_shard[counter] = first + count
        return first

    def _spec(self, path: str, rows: Array, codec: str | None, size: int | None) -> ArraySpec:
        if path not in self._catalog.specs:
            self._catalog.specs[path] = plan_array(path, rows, codec, size)
        return self._catalog.specs[path]

    def _create(self, spec: ArraySpec, first: int, rows: Array, created: list[str]) -> list[Shard]:
        shards = []
        starts = range(0, len(rows) if spec.row_bytes else 0, spec.shard_rows)
        for number, start in enumerate(starts, first):
            parts, size, digest = encode_shard(spec, rows[start : start + spec.shard_rows])
            self._objects.create(spec.key(number), parts)
            created.append(spec.key(number))
            shards.append(Shard(number, size, digest))
        return shards


def _rows_of(
    schema: Schema, name: str, columns: Mapping[str, Array], plan: Plan, count: int
) -> Array:
    """A field's rows in the segment. Extra rows hold `next_obs`, and are blank elsewhere."""
    sources = np.zeros(count, np.int64)
    sources[plan.rows] = plan.sources
    rows = columns[name].take(sources, axis=0)
    extra = plan.rows[plan.ends_run] + 1
    if name in schema.successors:
        rows[extra] = columns[schema.successors[name]][plan.sources[plan.ends_run]]
    elif varies(schema.fields[name]):
        blank = ragged.blank_value(schema.fields[name])
        for row in extra:
            rows[row] = blank
    else:
        rows[extra] = 0
    return rows
