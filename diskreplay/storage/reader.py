"""Reading stored fields by ref, wherever their rows are and whatever their kind.

An uncompressed field whose chunks are mapped is copied by one kernel. Any other read lists its
stretches, sorts them by row, maps what they lack, and decodes each chunk once.
"""

import resource
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from diskreplay import codecs
from diskreplay.backends.backend import Backend, Hold
from diskreplay.batch import Array
from diskreplay.codecs.codec import IMAGE_BYTES
from diskreplay.codecs.lossy import LossyCodec, Target
from diskreplay.errors import CorruptionError
from diskreplay.native import maps
from diskreplay.native.threads import run_in_pieces
from diskreplay.schema.casts import value_bytes
from diskreplay.schema.field import is_lossy, item_bytes, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import gather, ragged, shard
from diskreplay.storage.array import ArraySpec, field_path, row_types
from diskreplay.storage.cache import HotCache, Key
from diskreplay.storage.catalog import Catalog
from diskreplay.storage.gather import COUNT, DONE, ROW, TAIL_REFS
from diskreplay.storage.mapped import Job, MappedArray, Mapper
from diskreplay.storage.tail import Tail

# The chunks that a read holds at once, when they are copies.
PART_BYTES = 64 * 2**20

# The least work that is worth handing to another thread.
_PIECE_BYTES = 2**20
_PIECE_ROWS, _PIECE_STRETCHES = 96, 16
# Waiting for a page, 8 blocks, takes about as long as advice on 64 rows.
_REFS_A_BLOCK = 8
# Asking the system costs a tenth of a small read, so warm ones ask only after this many refs.
_REFS_A_LOOK = 2**14

# Refs, and the bytes to fill with their values.
_Want = tuple[Array, Array]


class RowReader:
    """Serves one tail. The caller makes sure that reads do not overlap."""

    def __init__(
        self, backend: Backend, catalog: Catalog, schema: Schema, tail: Tail, cache: HotCache
    ) -> None:
        self.chunks_decoded = 0
        self._catalog = catalog
        self._schema = schema
        self._tail = tail
        self._cache = cache
        self._mapper = Mapper(backend, catalog, cache)
        self._spec_count = self._blocks_read = self._refs_read = 0
        self._is_cold = True
        self._fixed = {
            name: (self._path(name), field.shape, field.dtype, item_bytes(field))
            for name, field in schema.fields.items()
            if not varies(field)
        }

    def release_unlisted(self) -> None:
        self._mapper.release_unlisted()

    def read(self, refs: Mapping[str, Array], hot: bool) -> dict[str, Array]:
        """Each field's values, shaped like its refs. `hot` goes through the hot cache."""
        self._begin(refs, hot)
        if not self._schema.fills:
            return self._read_listed(refs, hot)
        lacking = {name: self._lacking(name, each) for name, each in refs.items()}
        result = self._read_listed({n: np.where(lacking[n], -1, refs[n]) for n in refs}, hot)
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

    def _read_listed(self, refs: Mapping[str, Array], hot: bool) -> dict[str, Array]:
        arrays, in_place = self._mapper.arrays, not (hot or self._is_cold)
        result, count = {}, 0
        wants: dict[MappedArray, list[_Want]] = {}
        unsealed: dict[LossyCodec, list[Target]] = {}
        for name, chosen in refs.items():
            count += chosen.size
            if name not in self._fixed:
                result[name] = self._read_objects(name, chosen, hot)
                continue
            path, shape, dtype, size = self._fixed[name]
            flat, out = chosen.ravel(), maps.empty_bytes(chosen.size * size)
            result[name] = np.ndarray(chosen.shape + shape, dtype, out)
            array = arrays.get(path) or self._open(name, path)
            if codec := self._schema.lossy.get(name):
                rows, frames = self._in_tail(name, flat)
                pictures = out.reshape(len(flat), *shape)
                unsealed.setdefault(codec, []).extend(
                    zip(frames, map(pictures.__getitem__, rows), strict=True)
                )
                flat = np.where(flat < TAIL_REFS, flat, -1)
            if len(out) and not (in_place and _copy_in_place(array, flat, out)):
                wants.setdefault(array, []).append((flat, out))
        if wants:
            self._fill([_job(array, wanted) for array, wanted in wants.items()], hot)
        for codec, targets in unsealed.items():
            _paint(codec, targets)
        self._refs_read += count
        if self._is_cold or wants or self._refs_read >= _REFS_A_LOOK:
            self._look_at_disk()
        return result

    def _look_at_disk(self) -> None:
        """Advice costs a system call a chunk, so it is given only while reads reach the disk."""
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self._is_cold = (blocks - self._blocks_read) * _REFS_A_BLOCK > self._refs_read
        self._blocks_read, self._refs_read = blocks, 0

    def hold(self, refs: Mapping[str, Array], is_lasting: bool) -> list[Hold]:
        """Start to fetch what reading these refs will need."""
        self._begin({}, False)
        rows: dict[MappedArray, list[Array]] = {}
        varying: dict[str, list[Array]] = {}
        for name, chosen in refs.items():
            stored = chosen[(chosen >= 0) & (chosen < TAIL_REFS) & ~self._lacking(name, chosen)]
            home = self._schema.predecessors.get(name, name)
            rows.setdefault(self._arrays_of(home)[0], []).append((stored + 1) >> 1)
            if name not in self._fixed and len(stored):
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
            self._begin({}, False)
            path, rows = self._path(name), (refs[sealed] + 1) >> 1
            array = self._mapper.arrays.get(path) or self._open(name, path)
            stretches = np.stack([rows, np.ones_like(rows), sealed], axis=1)[rows.argsort()]
            self._map_and_decode([Job(array, stretches)], False, partial(_unpack_frames, column))
        return column

    def value_bytes(self, name: str, refs: Array) -> int:
        """The size of some values of a ragged or text field, from their offsets alone."""
        is_apart = (refs >= TAIL_REFS) | self._lacking(name, refs)
        pending = self.read({name: refs[is_apart]}, False)[name]
        bounds, values = self._read_bounds(name, refs[~is_apart], False)
        stored = int(np.diff(bounds).sum()) * values.spec.row_bytes
        return stored + sum(len(value_bytes(value)) for value in pending)

    def _begin(self, refs: Mapping[str, Array], hot: bool) -> None:
        if self._spec_count != len(self._catalog.specs):  # The first seal lays the arrays out.
            self._spec_count = len(self._catalog.specs)
            self._mapper.arrays.clear()
        self._mapper.release_revoked()
        if hot:
            self._cache.begin_read(
                [(name, each.size, each.flat[:1].tolist()) for name, each in refs.items()]
            )

    def _path(self, name: str) -> str:
        return field_path(self._schema.home(name))

    def _arrays_of(self, name: str) -> list[MappedArray]:
        """A field's one array, or those of its offsets and its values."""
        paths = row_types(self._schema.home(name), self._schema.fields[name])
        return [self._mapper.arrays.get(path) or self._open(name, path) for path in paths]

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
        self._mapper.arrays[path] = MappedArray(self._catalog.specs.get(path, unsealed), tail)
        return self._mapper.arrays[path]

    def _fill(self, jobs: list[Job], hot: bool) -> None:
        if hot:
            jobs = [self._copy_cached(job) for job in jobs]
        self._map_and_decode(jobs, hot, partial(self._decode, hot=hot))

    def _map_and_decode(self, jobs: list[Job], hot: bool, decode: Callable[[Job], int]) -> None:
        is_mapped = not hot and not any(array.lacking(stretches) for array, stretches in jobs)
        for part in [jobs] if is_mapped else _parts(jobs, hot):
            try:
                if not is_mapped:
                    self._mapper.map(part)
                for array, stretches in part if self._is_cold else ():
                    gather.advise(array.layout, array.shards, stretches, maps.MADVISE)
                for job in part:
                    while (row := decode(job)) != DONE:
                        self._mapper.doubt_chunk(job.array, row)
                        self._mapper.map(part)
            finally:
                self._mapper.finish()

    def _copy_cached(self, job: Job) -> Job:
        """Serve what the hot cache has, and return the rest."""
        (array, stretches), missed = job, np.zeros(len(job.stretches), bool)
        for lo, hi in pairwise(_chunk_edges(job)):
            chunk = self._cache.get(_cache_key(array.spec, int(stretches[lo, ROW])))
            if chunk is None:
                missed[lo:hi] = True
            else:
                gather.scatter(array.layout, chunk.ctypes.data, stretches, lo, hi)
        return Job(array, stretches[missed])

    def _decode(self, job: Job, hot: bool) -> int:
        """Fill a job's stretches, on several threads. Returns `DONE`, or a damaged chunk's row."""
        spec, count = job.array.spec, len(job.stretches)
        kept: list[tuple[Key, Array]] = []
        if hot or spec.decoder() is None:
            edges = _chunk_edges(job)
            work, count = (
                partial(_paint_chunks, job, edges)
                if spec.is_lossy and not hot
                else partial(_decode_by_codec, job, edges, kept if hot else None),
                len(edges) - 1,
            )
            # Small rows cost more in Python, which threads cannot share, than in the codec.
            pieces = 4 * count * spec.chunk_bytes // _PIECE_BYTES * (spec.row_bytes >= IMAGE_BYTES)
        else:
            work, rows = partial(_decode_by_kernel, job), int(job.stretches[:, COUNT].sum())
            by_chunks = min(rows // _PIECE_ROWS, count // _PIECE_STRETCHES) * spec.codec.compresses
            pieces = max(rows * spec.row_bytes // _PIECE_BYTES, by_chunks)
        outcomes, decoded = zip(*run_in_pieces(work, count, min(pieces, count)), strict=True)
        self.chunks_decoded += sum(decoded)
        for key, chunk in sorted(kept, key=lambda entry: entry[0]):
            self._cache.put(key, chunk)
        return max(outcomes)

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


def _copy_in_place(array: MappedArray, refs: Array, out: Array) -> bool:
    if array.spec.codec.compresses:
        return False
    if len(out) < 2 * _PIECE_BYTES:
        return gather.copy_raw(array.layout, array.shards, refs, out, 0, len(refs))
    work = partial(gather.copy_raw, array.layout, array.shards, refs, out)
    return all(run_in_pieces(work, len(refs), len(out) // _PIECE_BYTES))


def _job(array: MappedArray, wants: list[_Want]) -> Job:
    """Fills in zeros and tail values, and lists the rest."""
    stretches, end = np.empty((sum(len(refs) for refs, _ in wants), 3), np.int64), 0
    for refs, out in wants:
        if (end := gather.list_stretches(array.layout, refs, out, stretches, end)) < 0:
            raise CorruptionError("the index points outside the tail")
    return Job(array, stretches.take(stretches[:end, ROW].argsort(), axis=0))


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


def _chunk_edges(job: Job) -> list[int]:
    """Where each chunk's stretches begin, and where the last one's end."""
    chunks = job.stretches[:, ROW] // job.array.spec.chunk_rows
    inner = (np.flatnonzero(chunks[1:] != chunks[:-1]) + 1).tolist()
    return [0, *inner, len(chunks)] if len(chunks) else [0]


def _parts(jobs: list[Job], hot: bool) -> Iterator[list[Job]]:
    part, room = [], PART_BYTES
    for job in filter(lambda job: len(job.stretches), jobs):
        edges, size = _chunk_edges(job), job.array.spec.chunk_bytes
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


def _decode_by_kernel(job: Job, lo: int, hi: int) -> tuple[int, int]:
    array, stretches = job.array, job.stretches[lo:hi]
    buffer, decoder = np.empty(array.spec.chunk_bytes, np.uint8), array.spec.decoder()
    assert decoder is not None
    return gather.decode(array.layout, array.shards, stretches, buffer.ctypes.data, *decoder[:2])


def _decode_by_codec(
    job: Job, edges: list[int], kept: list[tuple[Key, Array]] | None, first: int, last: int
) -> tuple[int, int]:
    """As `gather.decode`, for chunks `first` to `last`. Those to be `kept` are decoded whole."""
    (array, stretches), spec = job, job.array.spec
    chunk = None
    for done, (lo, hi) in enumerate(pairwise(edges[first : last + 1])):
        row = int(stretches[lo, ROW])
        rows = _rows_in_chunk(spec, stretches[lo:hi]) if kept is None else None
        chunk = shard.decode_chunk(
            spec, array.stored_chunk(row), rows, chunk if kept is None else None
        )
        if chunk is None:
            return row, done
        gather.scatter(array.layout, chunk.ctypes.data, stretches, lo, hi)
        if kept is not None:
            kept.append((_cache_key(spec, row), chunk))
    return DONE, last - first


def _paint_chunks(job: Job, edges: list[int], first: int, last: int) -> tuple[int, int]:
    """As `_decode_by_codec`, with each picture decoded straight into its place in the batch."""
    (array, stretches), spec = job, job.array.spec
    assert isinstance(spec.codec, LossyCodec)
    for done, (lo, hi) in enumerate(pairwise(edges[first : last + 1])):
        row = int(stretches[lo, ROW])
        if (frames := shard.held_chunk(spec, array.stored_chunk(row))) is None:
            return row, done
        targets: list[Target] = []
        for start, count, address in stretches[lo:hi].tolist():
            pictures = maps.bytes_at(address, (count, *spec.shape))
            targets += zip(frames[start % spec.chunk_rows :], pictures, strict=False)
        if not spec.codec.paint(targets):
            return row, done
    return DONE, last - first


def _unpack_frames(column: Array, job: Job) -> int:
    """As `gather.decode`, for stretches of one row whose targets are places in a column."""
    spec = job.array.spec
    for lo, hi in pairwise(_chunk_edges(job)):
        rows, _, places = job.stretches[lo:hi].T
        stored = job.array.stored_chunk(int(rows[0]))
        if (chunk := shard.held_chunk(spec, stored)) is None:
            return int(rows[0])
        column[places] = chunk[rows % spec.chunk_rows]
    return DONE


def _paint(codec: LossyCodec, targets: list[Target]) -> None:
    """Decode frames of the tail, with each group on one thread."""
    by_group: dict[object, list[Target]] = {}
    for frame, out in targets:
        by_group.setdefault(frame and frame.chain()[0], []).append((frame, out))
    groups = list(by_group.values())

    def work(lo: int, hi: int) -> bool:
        return all(map(codec.paint, groups[lo:hi]))

    pieces = 4 * sum(out.nbytes for _, out in targets) // _PIECE_BYTES
    if not all(run_in_pieces(work, len(groups), min(pieces, len(groups)))):
        raise CorruptionError(
            f"a commit is damaged: it holds a {codec.name} packet that is not one"
        )


def _rows_in_chunk(spec: ArraySpec, stretches: Array) -> Iterator[int]:
    """Each once, in order. Lazy, as most codecs do not ask."""
    rows = {row + i for row, count, _ in stretches.tolist() for i in range(count)}
    yield from sorted(row % spec.chunk_rows for row in rows)


def _cache_key(spec: ArraySpec, row: int) -> Key:
    number, offset = divmod(row, spec.shard_rows)
    return number, (offset // spec.chunk_rows + 1) * spec.chunk_rows, spec.path
