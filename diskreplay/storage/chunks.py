"""The general way to read: chunk by chunk, from any back end, through the hot cache."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from diskreplay.backends.backend import Backend, Bytes, MissingObject, Span
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.storage import shard
from diskreplay.storage.array import ArraySpec
from diskreplay.storage.cache import HotCache, Key
from diskreplay.storage.catalog import Catalog

_MAX_INDEX_BYTES = 32 * 2**20
_FETCH_BYTES = 64 * 2**20

# An array, and a chunk's number counted from the array's first row.
Chunk = tuple[ArraySpec, int]


class ChunkReader:
    def __init__(self, backend: Backend, catalog: Catalog, cache: HotCache) -> None:
        self._backend = backend
        self._catalog = catalog
        self._cache = cache
        self._indexes: OrderedDict[str, Array] = OrderedDict()
        self._index_bytes = 0
        self.chunks_decoded = 0

    def read(self, chunks: Sequence[Chunk], keep: bool) -> Iterator[tuple[int, Array]]:
        """Each chunk's place in `chunks` and its bytes, in any order. `keep` caches them."""
        missing, size = [], 0
        for place, chunk in enumerate(chunks):
            cached = self._cache.get(_cache_key(chunk)) if keep or self._cache.size else None
            if cached is not None:
                yield place, cached
                continue
            missing.append(place)
            size += chunk[0].chunk_bytes
            if size >= _FETCH_BYTES:
                yield from self._fetch(chunks, missing, keep)
                missing, size = [], 0
        yield from self._fetch(chunks, missing, keep)

    def _fetch(
        self, chunks: Sequence[Chunk], places: list[int], keep: bool
    ) -> Iterator[tuple[int, Array]]:
        spans = self._spans([chunks[place] for place in places])
        for place, span, stored in zip(places, spans, self._read(spans), strict=True):
            spec, number = chunks[place]
            number %= spec.chunks_per_shard
            try:
                plain = shard.decode_chunk(self._name(span), spec, number, stored)
            except CorruptionError:
                plain = self._decode_again(chunks[place], span)
            self.chunks_decoded += 1
            if keep:
                self._cache.put(_cache_key(chunks[place]), plain)
            yield place, plain

    def _decode_again(self, chunk: Chunk, span: Span) -> Array:
        """Start from the shard's index, which shows whether it is still the same object."""
        spec, number = chunk
        self._backend.forget([span._replace(start=0, stop=shard.body_start(spec))])
        if span.key in self._indexes:
            self._index_bytes -= _held_bytes(self._indexes.pop(span.key))
        stored = self._read_again(self._spans([chunk])[0])
        return shard.decode_chunk(self._name(span), spec, number % spec.chunks_per_shard, stored)

    def _spans(self, chunks: list[Chunk]) -> list[Span]:
        homes = [(spec, number // spec.chunks_per_shard) for spec, number in chunks]
        listed = {(spec.path, n): (spec, self._catalog.shard(spec.path, n)) for spec, n in homes}
        self._load_indexes(list(listed.values()))
        spans = []
        for (spec, home), (_, number) in zip(homes, chunks, strict=True):
            key, number = spec.key(home), number % spec.chunks_per_shard
            if number >= len(self._indexes[key]):
                raise CorruptionError(f"{self._backend.url}/{key} has no chunk {number}")
            start, size = self._indexes[key][number].tolist()
            spans.append(Span(key, start, start + size, listed[spec.path, home][1].digest))
        return spans

    def _load_indexes(self, shards: list[tuple[ArraySpec, shard.Shard]]) -> None:
        while self._index_bytes > _MAX_INDEX_BYTES:
            self._index_bytes -= _held_bytes(self._indexes.popitem(last=False)[1])
        shards = [pair for pair in shards if pair[0].key(pair[1].number) not in self._indexes]
        spans = [
            Span(spec.key(listed.number), 0, shard.body_start(spec), listed.digest)
            for spec, listed in shards
        ]
        for (spec, listed), span, head in zip(shards, spans, self._read(spans), strict=True):
            try:
                index = shard.read_index(self._name(span), spec, listed, head)
            except CorruptionError:
                index = shard.read_index(self._name(span), spec, listed, self._read_again(span))
            self._indexes[span.key] = index.copy()
            self._index_bytes += _held_bytes(index)

    def _read(self, spans: list[Span]) -> list[Bytes]:
        try:
            return self._backend.read_spans(spans) if spans else []
        except FileNotFoundError as error:
            raise MissingObject(f"{self._backend.url}/{error.filename} is missing") from None

    def _read_again(self, span: Span) -> Bytes:
        """The damage may be in a cached copy alone."""
        self._backend.forget([span])
        return self._read([span])[0]

    def _name(self, span: Span) -> str:
        return f"{self._backend.url}/{span.key}"


def _cache_key(chunk: Chunk) -> Key:
    spec, number = chunk
    home, number = divmod(number, spec.chunks_per_shard)
    return home, (number + 1) * spec.chunk_rows, spec.path


def _held_bytes(index: Array) -> int:
    return index.nbytes + 256
