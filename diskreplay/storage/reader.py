"""Reading stored fields by ref, wherever their rows are and whatever their kind."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from diskreplay.backends.backend import Backend
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.native.memory import empty_bytes
from diskreplay.schema.field import Field, item_bytes, varies
from diskreplay.schema.schema import Schema
from diskreplay.storage import gather, ragged
from diskreplay.storage.array import ArraySpec, field_path
from diskreplay.storage.cache import HotCache
from diskreplay.storage.catalog import Catalog
from diskreplay.storage.chunks import Chunk, ChunkReader
from diskreplay.storage.mapped import MappedArray, MappedReader, Want
from diskreplay.storage.tail import Tail


class _Source(NamedTuple):
    """The array behind a field. `mapped` is None where the fast way cannot serve it."""

    spec: ArraySpec
    tail: list[Array]
    mapped: MappedArray | None


class RowReader:
    """Serves one tail. The caller makes sure that reads do not overlap."""

    def __init__(
        self, backend: Backend, catalog: Catalog, schema: Schema, tail: Tail, cache: HotCache
    ) -> None:
        self._is_local = backend.is_local
        self._catalog = catalog
        self._schema = schema
        self._tail = tail
        self._cache = cache
        self._mapped = MappedReader(backend, catalog)
        self._chunks = ChunkReader(backend, catalog, cache)
        self._sources: dict[str, _Source] = {}
        self._spec_count = 0
        self._fixed = {
            name: (schema.predecessors.get(name, name), field.shape, field.dtype, item_bytes(field))
            for name, field in schema.fields.items()
            if not varies(field)
        }

    @property
    def chunks_decoded(self) -> int:
        return self._mapped.chunks_decoded + self._chunks.chunks_decoded

    def release_unlisted(self) -> None:
        self._mapped.release_unlisted()

    def read(self, refs: Mapping[str, Array], hot: bool) -> dict[str, Array]:
        """Each field's values, shaped like its refs. `hot` goes through the hot cache."""
        if hot:
            self._cache.begin_read(
                [(name, each.size, each.flat[:1].tolist()) for name, each in refs.items()]
            )
        result = {}
        wants: dict[str, list[Want]] = {}
        for name, chosen in refs.items():
            if name not in self._fixed:
                result[name] = self._read_objects(name, chosen, hot)
                continue
            home, shape, dtype, size = self._fixed[name]
            out = empty_bytes(chosen.size * size)
            result[name] = np.ndarray(chosen.shape + shape, dtype, out)
            if len(out):
                wants.setdefault(home, []).append((chosen.ravel(), out))
        self._fill(wants, hot)
        return result

    def value_bytes(self, name: str, refs: Array) -> int:
        """The size of some values of a ragged or text field, from their offsets alone."""
        home, in_tail = self._schema.predecessors.get(name, name), refs >= gather.TAIL_REFS
        values = self._read_objects(name, refs[in_tail], False)
        total, stored = sum(len(ragged.value_bytes(value)) for value in values), refs[~in_tail]
        if len(stored):
            bounds = np.empty((len(stored), 2), np.int64)
            self._fill({home: [(stored, bounds.reshape(-1).view(np.uint8))]}, False)
            spec = self._catalog.specs[f"{field_path(home)}/values"]
            total += int(np.diff(bounds).sum()) * spec.row_bytes
        return total

    def _fill(self, wants: dict[str, list[Want]], hot: bool) -> None:
        if self._spec_count != len(self._catalog.specs):  # The first seal lays the arrays out.
            self._sources, self._spec_count = {}, len(self._catalog.specs)
        fast, general = [], []
        for name, wanted in wants.items():
            source = self._sources.get(name) or self._open(name)
            if source.mapped and not hot:
                fast.append((source.mapped, wanted))
            else:
                general.append((source, wanted))
        if fast:
            self._mapped.read(fast)
        if general:
            self._fill_by_chunk(general, hot)

    def _open(self, name: str) -> _Source:
        field, path = self._schema.fields[name], field_path(name)
        names = [name, self._schema.successors.get(name, name)]
        tail = [] if varies(field) else [self._tail.columns[name] for name in names]
        spec = self._catalog.specs.get(f"{path}/offsets" if varies(field) else path)
        unsealed = spec is None
        spec = spec or ArraySpec(path, field.dtype.name, field.shape, None, 1, 1)
        is_fast = (self._is_local or unsealed) and self._mapped.supports(spec)
        self._sources[name] = _Source(
            spec, tail, self._mapped.open(spec, tail) if is_fast else None
        )
        return self._sources[name]

    def _fill_by_chunk(self, requests: list[tuple[_Source, list[Want]]], hot: bool) -> None:
        """All arrays' chunks are asked for at once, so a bucket can serve them together."""
        chunks: list[Chunk] = []
        takers: list[list[tuple[Array, Array, Array]]] = []
        for (spec, tail, _), wants in requests:
            places: dict[int, int] = {}
            for refs, flat in wants:
                out = flat.reshape(len(refs), -1)
                stored = _fill_unstored(tail, refs, out)
                numbers, offsets = np.divmod((refs[stored] + 1) >> 1, spec.chunk_rows)
                for number, members in _groups(numbers):
                    if places.setdefault(number, len(chunks)) == len(chunks):
                        chunks.append((spec, number))
                        takers.append([])
                    takers[places[number]].append((out, stored[members], offsets[members]))
        for place, plain in self._chunks.read(chunks, hot):
            for out, entries, offsets in takers[place]:
                gather.scatter(plain.ctypes.data, offsets, out, entries)

    def _read_objects(self, name: str, refs: Array, hot: bool) -> Array:
        home, flat = self._schema.predecessors.get(name, name), refs.ravel()
        field = self._schema.fields[home]
        column = np.empty(len(flat), object)
        column.fill(ragged.blank_value(field))
        for is_next, source in enumerate([home, self._schema.successors.get(home, home)]):
            chosen = (flat >= gather.TAIL_REFS) & (flat & 1 == is_next)
            column[chosen] = self._tail.columns[source][(flat[chosen] - gather.TAIL_REFS) >> 1]
        stored = (flat >= 0) & (flat < gather.TAIL_REFS)
        if stored.any():
            bounds = np.empty(16 * int(stored.sum()), np.uint8)
            self._fill({home: [(flat[stored], bounds)]}, hot)
            column[stored] = self._read_values(home, field, bounds.view("i8").reshape(-1, 2), hot)
        return column.reshape(refs.shape)

    def _read_values(self, name: str, field: Field, bounds: Array, hot: bool) -> Array:
        spec = self._catalog.specs[f"{field_path(name)}/values"]
        lengths = bounds[:, 1] - bounds[:, 0]
        for start, stop in bounds[lengths != 0].tolist() if spec.row_bytes else []:
            if stop < start or not self._catalog.has_shard(
                spec.path, (stop - 1) // spec.shard_rows
            ):
                raise CorruptionError(f"the offsets of field {name!r} point outside its values")
        pieces: dict[int, list[tuple[int, int, int]]] = {}
        end = 0
        for start, stop in (bounds * spec.row_bytes).tolist():
            while start < stop:
                number, offset = divmod(start, spec.chunk_bytes)
                size = min(stop - start, spec.chunk_bytes - offset)
                pieces.setdefault(number, []).append((end, offset, size))
                start, end = start + size, end + size
        flat, numbers = np.empty(end, np.uint8), list(pieces)
        for place, plain in self._chunks.read([(spec, number) for number in numbers], hot):
            for target, offset, size in pieces[numbers[place]]:
                flat[target : target + size] = plain[offset : offset + size]
        return ragged.unpack(field, flat, lengths)


def _fill_unstored(tail: list[Array], refs: Array, out: Array) -> Array:
    """Fill in padding and tail values. Returns the entries that are left to fill."""
    out[refs < 0] = 0
    for is_next, column in enumerate(tail):
        entries = np.flatnonzero((refs >= gather.TAIL_REFS) & (refs & 1 == is_next))
        slots = (refs[entries] - gather.TAIL_REFS) >> 1
        if slots.max(initial=-1) >= len(column):
            raise CorruptionError("the index points outside the tail")
        gather.scatter(column.ctypes.data, slots, out, entries)
    return np.flatnonzero((refs >= 0) & (refs < gather.TAIL_REFS))


def _groups(numbers: Array) -> list[tuple[int, Array]]:
    """Each distinct number, with the places where it occurs."""
    order = numbers.argsort()
    distinct, starts = np.unique(numbers[order], return_index=True)
    edges = [*starts.tolist(), len(order)]
    return [(n, order[edges[i] : edges[i + 1]]) for i, n in enumerate(distinct.tolist())]
