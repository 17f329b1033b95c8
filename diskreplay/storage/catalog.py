"""The list of a store's segments, and of the arrays and shards that hold them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from diskreplay import codecs
from diskreplay.errors import CorruptionError
from diskreplay.schema.field import held_bytes
from diskreplay.schema.schema import Schema
from diskreplay.storage.array import ArraySpec, field_path, row_types
from diskreplay.storage.labels import label_key
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.shard import Shard

MAX_SEGMENTS = 2**24
_MAX_SHARD_ROWS = 2**24
_MAX_VALUE_SHARDS = 2**36
_MAX_SEGMENT_BYTES = 2**28


class Segment(NamedTuple):
    """Rows `number * segment_rows` onward, with one shard in each fixed-size array."""

    number: int
    rows: int
    steps: int
    first_id: int
    last_id: int
    shards: dict[str, list[Shard]]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Segment":
        number, rows, steps, first_id, last_id, listed = stored
        shards = {path: [Shard(*shard) for shard in found] for path, found in listed.items()}
        bounded("a segment's number", number, MAX_SEGMENTS - 1)
        bounded("a segment's steps", steps, bounded("a segment's rows", rows, 2**16))
        bounded("a segment's first id", first_id, bounded("an id", last_id, 2**63 - 2))
        for shard in (shard for found in shards.values() for shard in found):
            bounded("a shard's number", shard.number, _MAX_VALUE_SHARDS)
            bounded("a shard's size", shard.size, 2**40)
            if not re.fullmatch("[0-9a-f]{64}", shard.digest):
                raise ValueError("a shard's digest is not a SHA-256")
        return cls(number, rows, steps, first_id, last_id, shards)


class Catalog:
    """Holds the segments that have live steps, and those that a checkpoint pins.

    Attributes:
        next_shard: the next unused number, under "" for segments and by path for ragged values.
    """

    def __init__(self) -> None:
        self.segment_rows = 0
        self.specs: dict[str, ArraySpec] = {}
        self.next_shard: dict[str, int] = {}
        self.segments: dict[int, Segment] = {}
        self.stored_bytes: dict[str, int] = {}
        self.ledger = Ledger()
        self._shards: dict[tuple[str, int], Shard] = {}

    def shard(self, path: str, number: int) -> Shard:
        if (path, number) not in self._shards:
            raise CorruptionError(
                f"the index points to shard {number} of {path}, which is unlisted"
            )
        return self._shards[path, number]

    def has_shard(self, path: str, number: int) -> bool:
        return (path, number) in self._shards

    def shards_of(self, segment: Segment) -> Iterator[tuple[ArraySpec, Shard]]:
        for path, shards in segment.shards.items():
            for shard in shards:
                yield self.specs[path], shard

    def keys_of(self, segment: Segment) -> list[str]:
        keys = [spec.key(shard.number) for spec, shard in self.shards_of(segment)]
        return [*keys, label_key(segment.number)]

    def add(self, segment: Segment) -> None:
        self._enter(segment)
        self.ledger[str(segment.number)] = segment

    def remove(self, number: int) -> None:
        self._forget(number)
        del self.ledger[str(number)]

    def apply(self, captured: dict[str, Any]) -> None:
        """Follow a commit's changes to the ledger."""
        self.ledger.apply(captured)
        for key, stored in captured.items():
            if int(key) in self.segments:
                self._forget(int(key))
            if stored is not None:
                self._enter(Segment.from_json(stored))

    def layout_to_json(self) -> dict[str, Any]:
        return {
            "segment_rows": self.segment_rows,
            "arrays": {path: spec.to_json() for path, spec in dict(self.specs).items()},
            "next_shard": dict(self.next_shard),
        }

    def load_layout(self, stored: dict[str, Any], schema: Schema | None) -> None:
        """Paths come from the schema's names alone, so a commit cannot point outside the store."""
        types, lossy = {}, {field_path(n): c for n, c in schema.lossy.items()} if schema else {}
        for name in schema.stored if schema else []:
            types.update(row_types(name, schema.fields[name]))  # type: ignore[union-attr]
        self.segment_rows = stored["segment_rows"] and _rows(stored["segment_rows"], 2**16)
        row_bytes = held_bytes([schema.fields[name] for name in schema.stored]) if schema else 0
        if self.segment_rows > 2 and self.segment_rows * row_bytes > _MAX_SEGMENT_BYTES:
            raise ValueError("a segment of these fields is over the limit of 256 MiB")
        self.next_shard = {
            path: bounded("a shard's number", number, _MAX_VALUE_SHARDS if path else MAX_SEGMENTS)
            for path, number in stored["next_shard"].items()
        }
        ragged_values = {path[:-8] + "/values" for path in types if path.endswith("/offsets")}
        for path, (stored_codec, chunk_rows, shard_rows) in stored["arrays"].items():
            if path not in types:
                raise ValueError(f"array {path!r} belongs to no field")
            codec = codecs.from_json(stored_codec)
            shard_rows = _rows(shard_rows, _MAX_SHARD_ROWS)
            if shard_rows != self.segment_rows and path not in ragged_values:
                raise ValueError(f"a shard of {path!r} is not one segment long")
            spec = ArraySpec(path, *types[path], codec, _rows(chunk_rows, shard_rows), shard_rows)
            if (spec.is_lossy or path in lossy) and codec.name != getattr(
                lossy.get(path), "name", 0
            ):
                raise ValueError(f"array {path!r} and its field have different codecs")
            codec.check(spec.row_bytes)
            most = lossy[path].chunk_rows(spec.row_bytes) if spec.is_lossy else 1
            if spec.chunk_rows > most and spec.chunk_bytes > 2**24:
                raise ValueError(f"a chunk of {path!r} is over the limit of 16 MiB")
            if spec.chunks_per_shard > 2**16:
                raise ValueError(f"a shard of {path!r} is over the limit of 65,536 chunks")
            self.specs.setdefault(path, spec)

    def _enter(self, segment: Segment) -> None:
        for spec, shard in self.shards_of(segment):
            self._shards[spec.path, shard.number] = shard
            self.stored_bytes[spec.path] = self.stored_bytes.get(spec.path, 0) + shard.size
        self.segments[segment.number] = segment

    def _forget(self, number: int) -> None:
        for spec, shard in self.shards_of(self.segments.pop(number)):
            del self._shards[spec.path, shard.number]
            self.stored_bytes[spec.path] -= shard.size


def bounded(what: str, number: Any, most: int) -> int:
    """A stored number, if it is whole and between 0 and `most`."""
    if type(number) is not int or not 0 <= number <= most:
        raise ValueError(f"{what}, {number!r:.40}, is not between 0 and the limit, {most}")
    return number


def _rows(count: Any, most: int) -> int:
    if type(count) is not int or not 0 < count <= most or count & (count - 1):
        raise ValueError(f"a row count of {count!r} is not a power of two up to the limit, {most}")
    return count
