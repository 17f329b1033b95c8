"""Reading stored fields by ref, wherever their rows are and whatever their kind.

A kernel reads the fields whose chunks are mapped, and whose codecs are compiled. Any other read
lists its stretches, sorts them by row, maps what they lack, and decodes each chunk once.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from diskreplay import codecs
from diskreplay.backends.backend import Backend, Hold
from diskreplay.batch import Array
from diskreplay.codecs.lossy import LossyCodec, Target
from diskreplay.errors import CorruptionError
from diskreplay.kernels.files import read_chunks_ahead
from diskreplay.kernels.rows import PIECE_BYTES, Gatherer, new_values
from diskreplay.native.threads import core_count
from diskreplay.schema.casts import value_bytes
from diskreplay.schema.field import is_lossy, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import decoding, ragged
from diskreplay.storage.array import ArraySpec, row_types
from diskreplay.storage.cache import HotCache, Key
from diskreplay.storage.catalog import Catalog
from diskreplay.storage.decoding import ChunkByChunk, chunk_spans
from diskreplay.storage.mapped import ROW, Job, MappedArray, Mapper
from diskreplay.storage.tail import TAIL, Tail

# The chunks that a read holds at once, when they are copies.
PART_BYTES = 64 * 2**20

TAIL_REFS = 2 * TAIL

# Refs, and the bytes to fill with their values.
_Want = tuple[Array, Array]


class RowReader(Gatherer):
    """Serves one tail and one layout of the arrays. Reads must not overlap."""

    def __init__(
        self, backend: Backend, catalog: Catalog, schema: Schema, tail: Tail, cache: HotCache
    ) -> None:
        super().__init__(core_count())
        self._catalog = catalog
        self._schema = schema
        self._tail = tail
        self._cache = cache
        self._listings = cache.listings if backend.is_local else None
        self._mapper = Mapper(backend, catalog, cache)
        self._paths: dict[str, list[str]] = {}

    def release_unlisted(self) -> None:
        self._mapper.release_unlisted()

    def release_revoked(self) -> None:
        self._mapper.release_revoked()

    def read_hot(self, refs: Mapping[str, Array], needed_at_once: object = ()) -> dict[str, Array]:
        """As `read`, through the hot cache."""
        self._cache.begin_read([(name, r.size, r.flat[:1].tolist()) for name, r in refs.items()])
        return self.read_slowly(refs, True, refs)

    def read_slowly(
        self, refs: Mapping[str, Array], hot: bool, needed_at_once: Collection[str]
    ) -> dict[str, Array]:
        if not any(map(self._schema.has_fill, refs)):
            return self._read_listed(refs, hot, needed_at_once)
        lacking = {name: self._lacking(name, each) for name, each in refs.items()}
        present = {name: np.where(lacking[name], -1, refs[name]) for name in refs}
        result = self._read_listed(present, hot, needed_at_once)
        for name, chosen in lacking.items():
            if chosen.any():
                result[name][chosen] = self._schema.filled(name, int(chosen.sum()))
        return result

    def _lacking(self, name: str, refs: Array) -> Array:
        """Which refs point into segments that are older than the field, and read as its fill."""
        if not self._schema.has_fill(name):
            return np.zeros(refs.shape, bool)
        is_sealed = (refs >= 0) & (refs < TAIL_REFS)
        numbers = np.where(is_sealed, refs // (2 * self._catalog.segment_rows), -1)
        home, field = self._schema.home(name), self._schema.fields[name]
        found = filter(None, map(self._catalog.segments.get, np.unique(numbers).tolist()))
        return np.isin(numbers, [each.number for each in found if not each.holds(home, field)])

    def _read_listed(
        self, refs: Mapping[str, Array], hot: bool, needed_at_once: Collection[str]
    ) -> dict[str, Array]:
        result, urgent = {}, set()
        wants: dict[MappedArray, list[_Want]] = {}
        unsealed: dict[LossyCodec, list[Target]] = {}
        for name, chosen in refs.items():
            if varies(field := self._schema.fields[name]):
                result[name] = self._read_objects(name, chosen, hot)
                continue
            (array,), flat = self._arrays_of(name), chosen.ravel()
            out = result[name] = new_values(chosen, field.shape, field.dtype)
            if codec := self._schema.lossy.get(name):
                rows, frames = self._in_tail(name, flat)
                pictures = map(out.reshape(len(flat), *field.shape).__getitem__, rows)
                unsealed.setdefault(codec, []).extend(zip(frames, pictures, strict=True))
                flat = np.where(flat < TAIL_REFS, flat, -1)
            elif array.format and not self._schema.has_fill(name):
                self.at_hand[name] = array, field.shape, field.dtype
            is_raw = not (hot or self.is_cold or array.spec.codec.compresses)
            if out.size and not (is_raw and array.copy(flat, out, self.threads)):
                wants.setdefault(array, []).append((flat, out))
                urgent.update([array] * (name in needed_at_once))
        self._fill([_job(array, wanted) for array, wanted in wants.items()], hot, result, urgent)
        for codec, targets in unsealed.items():
            decoding.paint_tail(codec, targets)
        return result

    def hold(self, refs: Mapping[str, Array], is_lasting: bool) -> list[Hold]:
        """Start to fetch what reading these refs will need."""
        rows: dict[MappedArray, list[Array]] = {}
        varying: dict[str, list[Array]] = {}
        for name, chosen in refs.items():
            stored = chosen[(chosen >= 0) & (chosen < TAIL_REFS) & ~self._lacking(name, chosen)]
            home = self._schema.predecessors.get(name, name)
            rows.setdefault(self._arrays_of(home)[0], []).append((stored + 1) >> 1)
            if varies(self._schema.fields[name]) and len(stored):
                varying.setdefault(home, []).append(stored)
        jobs = [
            Job(array, np.sort(np.concatenate(each))[:, None].repeat(3, axis=1))
            for array, each in rows.items()
        ]
        holds, jobs = [self._mapper.hold(jobs, is_lasting)], []
        for name, each in varying.items():
            bounds, values = self._read_bounds(name, np.concatenate(each), False)
            if len(bounds := self._filled_bounds(name, values.spec, bounds)):
                jobs.append(_values_job(values, bounds, np.empty(0, np.uint8)))
        return [*holds, self._mapper.hold(jobs, is_lasting)] if jobs else holds

    def read_frames(self, name: str, refs: Array) -> Array:
        """The values of a lossy field as they are held, not decoded."""
        column, (rows, frames) = np.full(len(refs), None, object), self._in_tail(name, refs)
        column[rows] = frames
        if len(sealed := np.flatnonzero((refs >= 0) & (refs < TAIL_REFS))):
            (array,), rows = self._arrays_of(name), (refs[sealed] + 1) >> 1
            stretches = np.stack([rows, np.ones_like(rows), sealed], axis=1)[rows.argsort()]
            fill = partial(decoding.take_frames, column)
            self._map_and_decode(
                [Job(array, stretches)],
                False,
                lambda job: ChunkByChunk(job, fill, None, False).run(),
            )
        return column

    def value_bytes(self, name: str, refs: Array) -> int:
        """The size of some values of a ragged or text field, from their offsets alone."""
        is_apart = (refs >= TAIL_REFS) | self._lacking(name, refs)
        pending = self.read_slowly({name: refs[is_apart]}, False, ())[name]
        bounds, values = self._read_bounds(name, refs[~is_apart], False)
        stored = int(np.diff(bounds).sum()) * values.spec.row_bytes
        return stored + sum(len(value_bytes(value)) for value in pending)

    def _arrays_of(self, name: str) -> list[MappedArray]:
        """A field's one array, or those of its offsets and its values."""
        if name not in self._paths:
            self._paths[name] = list(row_types(self._schema.home(name), self._schema.fields[name]))
        return [self._mapper.arrays.get(p) or self._open(name, p) for p in self._paths[name]]

    def _open(self, name: str, path: str) -> MappedArray:
        """One of a field's arrays. Until it is laid out, its rows are all in the tail."""
        name = self._schema.predecessors.get(name, name)
        field, names = self._schema.fields[name], [name, self._schema.successors.get(name, name)]
        tail = (
            [] if varies(field) or is_lossy(field) else [self._tail.columns[name] for name in names]
        )
        unsealed = ArraySpec(
            path, *row_types(self._schema.home(name), field)[path], codecs.RAW, 1, 1
        )
        spec = self._catalog.specs.get(path, unsealed)
        self._mapper.arrays[path] = MappedArray(spec, tail, self._listings)
        return self._mapper.arrays[path]

    def _fill(
        self, jobs: list[Job], hot: bool, batch: object = None, urgent: Collection[Any] = ()
    ) -> None:
        """`batch` owns the jobs' targets. Without it, they are all `urgent`."""

        def decode(job: Job) -> int:
            work = self._decoding(job, dict(batch) if isinstance(batch, dict) else None)
            may_wait = batch is not None and job.array not in urgent and self.postponed is not None
            if may_wait and job.array.spec.codec.compresses and work.size >= PIECE_BYTES:
                self.postponed.append(work)
                return -1
            return work.run()

        if hot:
            self._map_and_decode([self._copy_cached(job) for job in jobs], True, self._decode_hot)
        else:
            self._map_and_decode(jobs, False, decode)

    def _map_and_decode(self, jobs: list[Job], hot: bool, decode: Callable[[Job], int]) -> None:
        is_mapped = not hot and not any(array.lacking(stretches) for array, stretches in jobs)
        for part in [jobs] if is_mapped else _parts(jobs, hot):
            try:
                if not is_mapped:
                    self._mapper.map(part)
                for array, stretches in part if self.is_cold else ():
                    read_chunks_ahead(array.chunks(stretches)[0])
                for job in part:
                    while (row := decode(job)) >= 0:
                        self._mapper.doubt_chunk(job.array, row)
                        self._mapper.map(part)
            finally:
                self._mapper.finish()

    def _decoding(self, job: Job, batch: object) -> Any:
        array, stretches = job
        chunks, maps = array.chunks(stretches)
        self.chunks_decoded += len(chunks) * array.spec.codec.compresses
        if array.format:
            return array.format.decoding(chunks, stretches, (maps, batch), self.threads)
        fill = decoding.paint_rows if array.spec.is_lossy else decoding.copy_rows
        return ChunkByChunk(job, fill, batch)

    def _copy_cached(self, job: Job) -> Job:
        """Serve what the hot cache has, and return the rest."""
        (array, stretches), missed = job, np.zeros(len(job.stretches), bool)
        for lo, hi in chunk_spans(job):
            chunk = self._cache.get(_cache_key(array.spec, int(stretches[lo, ROW])))
            if chunk is None:
                missed[lo:hi] = True
            else:
                decoding.scatter(array.spec, chunk, stretches[lo:hi])
        return Job(array, stretches[missed])

    def _decode_hot(self, job: Job) -> int:
        kept: dict[int, Array] = {}
        damaged = ChunkByChunk(job, partial(decoding.keep_chunk, kept), None).run()
        self.chunks_decoded += len(kept)
        for row, chunk in sorted(kept.items()):
            self._cache.put(_cache_key(job.array.spec, row), chunk)
        return damaged

    def _in_tail(self, name: str, refs: Array) -> tuple[Array, Array]:
        """Which refs to a column of objects point into the tail, and the objects there."""
        home, rows = self._schema.predecessors.get(name, name), np.flatnonzero(refs >= TAIL_REFS)
        slots, is_next = divmod(refs[rows] - TAIL_REFS, 2)
        own, twin = (self._tail.columns[n] for n in (home, self._schema.successors.get(home, home)))
        return rows, np.where(is_next, twin[slots], own[slots])

    def _read_objects(self, name: str, refs: Array, hot: bool) -> Array:
        home, flat = self._schema.predecessors.get(name, name), refs.ravel()
        column = np.empty(len(flat), object)
        column.fill(ragged.blank_value(self._schema.fields[home]))
        rows, values = self._in_tail(name, flat)
        column[rows] = values
        stored = (flat >= 0) & (flat < TAIL_REFS)
        if stored.any():
            column[stored] = self._read_values(home, flat[stored], hot)
        return column.reshape(refs.shape)

    def _read_bounds(self, name: str, refs: Array, hot: bool) -> tuple[Array, MappedArray]:
        """Where some values of a ragged field begin and end, and the array that has them."""
        offsets, values = self._arrays_of(name)
        out = np.empty(16 * len(refs), np.uint8)
        self._fill([_job(offsets, [(refs, out)])], hot)
        return out.view(np.int64).reshape(-1, 2), values

    def _read_values(self, name: str, refs: Array, hot: bool) -> Array:
        bounds, values = self._read_bounds(name, refs, hot)
        field, spec = self._schema.fields[name], values.spec
        lengths = bounds[:, 1] - bounds[:, 0]
        flat = np.empty(0, np.uint8)
        if len(bounds := self._filled_bounds(name, spec, bounds)):
            flat = np.empty(int(lengths.sum()) * spec.row_bytes, np.uint8)
            self._fill([_values_job(values, bounds, flat)], hot)
        return ragged.unpack(field, flat, lengths)

    def _filled_bounds(self, name: str, spec: ArraySpec, bounds: Array) -> Array:
        """Those of the values that are not empty, checked."""
        bounds = bounds[bounds[:, 0] != bounds[:, 1]] if spec.row_bytes else bounds[:0]
        ends = np.unique((bounds - (0, 1)) // spec.shard_rows).astype(int).tolist()
        is_listed = all(self._catalog.has_shard(spec.path, number) for number in ends)
        if not is_listed or (bounds[:, 1] - bounds[:, 0] < 0).any():
            raise CorruptionError(f"the offsets of field {name!r} point outside its values")
        return bounds


def _job(array: MappedArray, wants: list[_Want]) -> Job:
    """Fills in zeros and tail values, and lists the rest."""
    if (stretches := array.stretches(wants)) is None:
        raise CorruptionError("the index points outside the tail")
    return Job(array, stretches)


def _values_job(array: MappedArray, bounds: Array, out: Array) -> Job:
    """Ranges of rows, cut where chunks meet, that go to `out` end to end."""
    size = array.spec.chunk_rows
    pieces = (bounds[:, 1] - 1) // size - bounds[:, 0] // size + 1
    starts, stops = bounds.repeat(pieces, axis=0).T
    chunks = starts // size + np.arange(len(starts)) - (pieces.cumsum() - pieces).repeat(pieces)
    rows = np.maximum(starts, chunks * size)
    counts = np.minimum(stops, (chunks + 1) * size) - rows
    targets = out.ctypes.data + (counts.cumsum() - counts) * array.spec.row_bytes
    return Job(array, np.stack([rows, counts, targets], axis=1).take(rows.argsort(), axis=0))


def _parts(jobs: list[Job], hot: bool) -> Iterator[list[Job]]:
    part, room = [], PART_BYTES
    for job in filter(lambda job: len(job.stretches), jobs):
        edges, size = [0, *(hi for _, hi in chunk_spans(job))], job.array.spec.chunk_bytes
        size = size if hot else size // job.array.spec.codec.usual_ratio + 1
        while len(edges) > 1:
            count = min(-(-room // size), len(edges) - 1)
            part.append(Job(job.array, job.stretches[edges[0] : edges[count]]))
            edges, room = edges[count:], room - count * size
            if room <= 0:
                yield part
                part, room = [], PART_BYTES
    if part:
        yield part


def _cache_key(spec: ArraySpec, row: int) -> Key:
    number, offset = divmod(row, spec.shard_rows)
    return number, (offset // spec.chunk_rows + 1) * spec.chunk_rows, spec.path
