"""Writing steps out as the shards of new segments."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from diskreplay.backends.backend import Backend, Upload, create_together
from diskreplay.batch import Array
from diskreplay.codecs.settings import Compression
from diskreplay.errors import StorageError
from diskreplay.schema.casts import object_column
from diskreplay.schema.field import Field, is_lossy, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import labels, ragged
from diskreplay.storage.array import ArraySpec, field_path, plan_array, plan_frames
from diskreplay.storage.catalog import MAX_SEGMENTS, Catalog, Segment
from diskreplay.storage.labels import Label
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
    label: Callable[[], Label]


class FieldRows(NamedTuple):
    """What a field holds in each row of a segment."""

    home: str
    field: Field
    rows: Array


class SegmentWriter:
    """Safe to call from any thread: it takes numbers from the catalog, and adds nothing to it."""

    def __init__(self, backend: Backend, catalog: Catalog) -> None:
        self._backend = backend
        self._catalog = catalog
        self._turn = threading.Lock()

    def write(self, fields: Callable[[int], Iterable[FieldRows]], plan: Plan) -> Segment:
        """`fields` gives the segment's fields, when told how many rows it has."""
        for _ in range(_ATTEMPTS):
            segment = self._begin(plan)
            # A writer that has lost the store may still fill a number. Then take the next.
            if create_together(self._backend, self._uploads(fields(segment.rows), plan, segment)):
                return segment
        raise StorageError(f"new shards of {self._backend.url} keep finding their names taken")

    def extend(self, segment: Segment, new: FieldRows, created: list[str]) -> Segment:
        """The entry of a segment with one more field. `created` gains the keys of its shards."""
        segment = segment._replace(shards=dict(segment.shards))
        self._backend.create_all(self._field_uploads(*new, segment), created)
        return segment

    def _begin(self, plan: Plan) -> Segment:
        if self._catalog.next_shard.get("", 0) >= MAX_SEGMENTS:
            raise StorageError(f"{self._backend.url} has used all {MAX_SEGMENTS} segment numbers")
        ids, rows = plan.ids, int(plan.rows[-1]) + 1 + int(plan.ends_run[-1])
        return Segment(self._take("", 1), rows, len(ids), int(ids.min()), int(ids.max()), {})

    def _uploads(
        self, fields: Iterable[FieldRows], plan: Plan, segment: Segment
    ) -> Iterator[Upload]:
        """The segment's objects, encoded as they are asked for, and listed in `segment`."""
        for each in fields:
            yield from self._field_uploads(*each, segment)
        yield label_upload(self._catalog, segment, plan.label())

    def _field_uploads(
        self, home: str, field: Field, rows: Array, segment: Segment
    ) -> Iterator[Upload]:
        path = field_path(home)
        if varies(field):
            values, lengths = ragged.pack(field, rows)
            spec = self._spec(f"{path}/values", values, field.compression, None)
            first = self._take(spec.path, -(-len(values) // spec.shard_rows))
            yield from _shards(spec, first, values, segment)
            ends = first * spec.shard_rows + np.cumsum(lengths)
            path, rows = f"{path}/offsets", np.stack([ends - lengths, ends], axis=1)
        elif is_lossy(field):
            self._catalog.specs.setdefault(
                path, plan_frames(path, field, self._catalog.segment_rows)
            )
        spec = self._spec(path, rows, field.compression, self._catalog.segment_rows)
        yield from _shards(spec, segment.number, rows, segment)

    def _take(self, counter: str, count: int) -> int:
        with self._turn:
            first = self._catalog.next_shard.get(counter, 0)
            self._catalog.next_shard[counter] = first + count
        return first

    def _spec(
        self, path: str, rows: Array, compression: Compression, size: int | None
    ) -> ArraySpec:
        if path not in self._catalog.specs:
            self._catalog.specs.setdefault(path, plan_array(path, rows, compression, size))
        return self._catalog.specs[path]


def label_upload(catalog: Catalog, segment: Segment, label: Label) -> Upload:
    about = label.about | {"layout": catalog.layout_to_json(), "segment": segment}
    parts = labels.encode(segment.number, Label(label.steps, about))
    return Upload(labels.label_key(segment.number), parts)


def _shards(spec: ArraySpec, first: int, rows: Array, segment: Segment) -> Iterator[Upload]:
    listed = segment.shards[spec.path] = []
    starts = range(0, len(rows) if spec.row_bytes else 0, spec.shard_rows)
    for number, start in enumerate(starts, first):
        parts, size, digest = encode_shard(spec, rows[start : start + spec.shard_rows])
        listed.append(Shard(number, size, digest))
        yield Upload(spec.key(number), parts, digest)


def laid_out(
    schema: Schema, columns: Mapping[str, Array], plan: Plan, count: int
) -> Iterator[FieldRows]:
    """The fields of a planned segment with `count` rows, one at a time.

    A row that holds neither a step nor a `next_obs` is blank.
    """
    sources, is_blank = np.zeros(count, np.int64), np.ones(count, bool)
    sources[plan.rows], is_blank[plan.rows] = plan.sources, False
    blank, extra = np.flatnonzero(is_blank), plan.rows[plan.ends_run] + 1
    for name in schema.stored:
        field, rows = schema.fields[name], columns[name].take(sources, axis=0)
        if varies(field):
            rows[blank] = object_column([ragged.blank_value(field)])
        else:
            rows[blank] = None if name in schema.lossy else 0
        if name in schema.successors:
            rows[extra] = columns[schema.successors[name]][plan.sources[plan.ends_run]]
        yield FieldRows(schema.home(name), field, rows)
