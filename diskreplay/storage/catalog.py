"""The list of a store's segments, and of the arrays and shards that hold them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay import codecs
from diskreplay.batch import Array
from diskreplay.errors import NONSENSE, CorruptionError
from diskreplay.native.sparse import runs_in
from diskreplay.schema.field import Field, held_bytes
from diskreplay.schema.schema import Schema, checked_declaration, fields_from_json, fields_to_json
from diskreplay.storage.array import ArraySpec, field_path, row_types
from diskreplay.storage.commit import Commit
from diskreplay.storage.labels import label_key
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.pages import Shelf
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

    @property
    def size(self) -> int:
        """The bytes of its shards."""
        return sum(shard.size for shards in self.shards.values() for shard in shards)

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

    def holds(self, home: str, field: Field) -> bool:
        """One that was sealed before a field came, or after it went, does not."""
        return row_types(home, field).keys() <= self.shards.keys()


class Segments(Mapping[int, Segment]):
    """The listed segments by number, each read from the ledger when it is first asked for."""

    def __init__(self, ledger: Ledger) -> None:
        self.shards: dict[tuple[str, int], Shard] = {}  # Of those that have been read.
        self._ledger = ledger
        self._is_listed = np.zeros(0, bool)
        self._read: dict[int, tuple[Any, Segment]] = {}  # With the entry that it came from.

    def __getitem__(self, number: int) -> Segment:
        if number not in self:
            raise KeyError(number)
        try:
            stored = self._ledger[str(number)]
            if number not in self._read or self._read[number][0] is not stored:
                self.enter(number, stored)
        except NONSENSE as error:
            raise CorruptionError(f"the entry of segment {number} is damaged: {error}") from error
        return self._read[number][1]

    def __contains__(self, number: Any) -> bool:
        return bool(0 <= number < len(self._is_listed) and self._is_listed[number])

    def __iter__(self) -> Iterator[int]:
        return iter(self.numbers().tolist())

    def __len__(self) -> int:
        return int(np.count_nonzero(self._is_listed))

    def numbers(self) -> Array:
        return np.flatnonzero(self._is_listed)

    def enter(self, number: int, stored: Any) -> None:
        segment = stored if isinstance(stored, Segment) else Segment.from_json(stored)
        if segment.number != number:
            raise ValueError(f"it lists segment {segment.number} as {number}")
        if number >= len(self._is_listed):
            self._is_listed = np.pad(self._is_listed, (0, number + 64 - len(self._is_listed)))
        self._unread(number)  # It stays listed, so it is read again if the rest of this fails.
        for path, shards in segment.shards.items():
            self.shards.update({(path, shard.number): shard for shard in shards})
        self._read[number] = stored, segment
        self._is_listed[number] = True

    def forget(self, number: int) -> None:
        self._unread(number)
        self._is_listed[number : number + 1] = False

    def _unread(self, number: int) -> None:
        if number in self._read:
            for path, shards in self._read.pop(number)[1].shards.items():
                for shard in shards:
                    self.shards.pop((path, shard.number), None)

    def list_only(self, spans: list[list[int]]) -> None:
        is_listed = np.zeros(bounded("a segment", spans[-1][1], MAX_SEGMENTS) if spans else 0, bool)
        for start, stop in spans:
            is_listed[bounded("a segment", start, stop) : stop] = True
        numbers = self.numbers()
        for number in numbers[~np.append(is_listed, False).take(numbers, mode="clip")].tolist():
            self.forget(number)
        self._is_listed = is_listed


class Catalog:
    """Holds the segments that have live steps, and those that a checkpoint pins.

    Attributes:
        next_shard: the next unused number, under "" for segments and by path for ragged values.
        homes: once the fields have been edited, every home that any field has had.
    """

    def __init__(self, shelf: Shelf | None = None) -> None:
        self.segment_rows = 0
        self.specs: dict[str, ArraySpec] = {}
        self.next_shard: dict[str, int] = {}
        self.homes: dict[str, Field] = {}
        self.stored_bytes: dict[str, int] = {}
        self.ledger = Ledger("segments", shelf, stays_loaded=True)
        self.segments = Segments(self.ledger)

    def shard(self, path: str, number: int) -> Shard:
        if not self.has_shard(path, number):
            raise CorruptionError(
                f"the index points to shard {number} of {path}, which is unlisted"
            )
        return self.segments.shards[path, number]

    def has_shard(self, path: str, number: int) -> bool:
        """A shard of ragged values is known only once its segment is, as by a read of offsets."""
        if (path, number) not in self.segments.shards:
            self.segments.get(number)
        return (path, number) in self.segments.shards

    def shards_of(self, segment: Segment) -> Iterator[tuple[ArraySpec, Shard]]:
        for path, shards in segment.shards.items():
            for shard in shards:
                yield self.specs[path], shard

    def keys_of(self, segment: Segment) -> list[str]:
        keys = [spec.key(shard.number) for spec, shard in self.shards_of(segment)]
        return [*keys, label_key(segment.number)]

    def add(self, segment: Segment) -> None:
        """List a segment, in place of any entry that it has."""
        sizes = self._sizes_with(segment, self.segments.get(segment.number))
        self.ledger[str(segment.number)] = segment
        self.stored_bytes = sizes
        self.segments.enter(segment.number, segment)

    def stored_fields(self, schema: Schema | None) -> dict[str, Field]:
        """By home, every field that a segment may hold."""
        fields = self.homes | (schema.by_home() if schema else {})
        return {home: field for home, field in fields.items() if not field.mutable}

    def remove(self, number: int) -> None:
        sizes = self._sizes_with(None, self.segments[number])
        self.segments.forget(number)
        self.stored_bytes = sizes
        del self.ledger[str(number)]

    def listed_to_json(self) -> list[list[int]]:
        return runs_in(self.segments.numbers())

    def apply(self, commit: Commit) -> None:
        """Follow a commit's changes to the ledger."""
        for key, stored in self.ledger.apply(commit).items():
            number = bounded("a segment's number", int(key), MAX_SEGMENTS - 1)
            if stored is None:
                self.segments.forget(number)
            else:
                self.segments.enter(number, stored)
                if unknown := stored[5].keys() - self.specs.keys():
                    raise ValueError(f"array {min(unknown)!r} belongs to no field")
        if "listed" in commit.header:
            self.segments.list_only(commit.header["listed"])
        sizes = commit.header["stored_bytes"].items()
        self.stored_bytes = {path: bounded("a size", size, 2**63) for path, size in sizes}

    def layout_to_json(self) -> dict[str, Any]:
        return {
            "segment_rows": self.segment_rows,
            "arrays": {path: spec.to_json() for path, spec in dict(self.specs).items()},
            "next_shard": dict(self.next_shard),
        } | ({"homes": fields_to_json(self.homes)} if self.homes else {})

    def load_layout(self, stored: dict[str, Any], schema: Schema | None) -> None:
        """Paths are made from fields' names, so a commit cannot point outside the store."""
        self.homes = _checked_homes(fields_from_json(stored.get("homes", {})))
        fields = self.stored_fields(schema)
        types = {k: v for home, field in fields.items() for k, v in row_types(home, field).items()}
        lossy = {field_path(h): c for h, f in fields.items() if (c := codecs.lossy(f.compression))}
        self.segment_rows = stored["segment_rows"] and _rows(stored["segment_rows"], 2**16)
        row_bytes = 0 if self.homes else held_bytes(list(fields.values()))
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

    def _sizes_with(self, added: Segment | None, removed: Segment | None) -> dict[str, int]:
        """A copy, as a count that failed halfway could go below 0, which no commit may hold."""
        sizes = dict(self.stored_bytes)
        for sign, segment in (1, added), (-1, removed):
            for spec, shard in self.shards_of(segment) if segment else ():
                sizes[spec.path] = sizes.get(spec.path, 0) + sign * shard.size
        return sizes


def bounded(what: str, number: Any, most: int) -> int:
    """A stored number, if it is whole and between 0 and `most`."""
    if type(number) is not int or not 0 <= number <= most:
        raise ValueError(f"{what}, {number!r:.40}, is not between 0 and the limit, {most}")
    return number


def _checked_homes(homes: dict[str, Field]) -> dict[str, Field]:
    """A mutable field that is gone leaves no array, so later homes may lie in or around its own."""
    for home, field in homes.items():
        checked_declaration({home: field})
    checked_declaration({home: field for home, field in homes.items() if not field.mutable})
    return homes


def _rows(count: Any, most: int) -> int:
    if type(count) is not int or not 0 < count <= most or count & (count - 1):
        raise ValueError(f"a row count of {count!r} is not a power of two up to the limit, {most}")
    return count
