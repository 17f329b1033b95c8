"""Telling whether an episode is one that a merge has brought.

Its id does not say: a rewind gives ids again, and copies of a store share their identifier. Nor do
its values: it may have been trimmed since, and two takes may be equal. So an episode is a known
take if it has the same origin and birth, and each of its steps is one of that take's, in id and in
values. Release 2.0 notes no birth, and then the rest decides.

Metadata, mutable fields and the flags that end an episode may all be edited, and have no say.
"""

import zlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.digests import digest_rows
from diskreplay.schema.schema import Columns
from diskreplay.store.receipts import Origin, Take
from diskreplay.store.scan import Scan

_UNREAD: Array = np.zeros(0, np.uint32)


class Tracing:
    """Makes takes of some episodes, from their steps as these are read in order."""

    def __init__(self, source: Scan, records: Array, names: Iterable[str]) -> None:
        assert source.schema is not None
        schema, self._outlines = source.schema, outlines(source, records)
        unsteady = *schema.mutable, schema.terminated, schema.truncated
        self.homes = {name: schema.home(name) for name in names if name not in unsteady}
        self._lossy = schema.lossy
        self.ids = np.concatenate([take.ids for take in self._outlines] or [_UNREAD])
        self._ends = np.cumsum([len(take.ids) for take in self._outlines])
        self._marks = np.zeros(len(self.ids), np.uint32)
        self._sums = {name: np.zeros(len(records), np.uint64) for name in self.homes}

    def see(self, rows: Array, columns: Columns) -> None:
        owners, ids = self._ends.searchsorted(rows, "right"), self.ids[rows]
        for name, home in self.homes.items():
            column = _packet_digests(columns[name]) if name in self._lossy else columns[name]
            salt = np.full(len(rows), zlib.crc32(home.encode(errors="surrogatepass")), np.int64)
            digests = digest_rows([column, ids, salt], len(rows))
            self._marks[rows] += (digests >> np.uint64(32)).astype(np.uint32)
            np.add.at(self._sums[name], owners, digests)

    def takes(self) -> list[Take]:
        sums = {self.homes[name]: each.tolist() for name, each in self._sums.items()}
        return [
            take._replace(
                marks=self._marks[end - len(take.ids) : end],
                digests={home: f"{each[at]:x}" for home, each in sums.items()},
            )
            for at, (take, end) in enumerate(zip(self._outlines, self._ends, strict=True))
        ]


class _Sighting(NamedTuple):
    """A take, and the store in which to read it if it is only an outline."""

    take: Take
    source: Scan

    def in_full(self, homes: Collection[str] | None = None) -> Take:
        if len(self.take.marks):
            return self.take
        source, episode, schema = self.source, self.take.origin[1], self.source.schema
        assert schema is not None
        names = [name for name in schema.fields if homes is None or schema.home(name) in homes]
        tracing, done = Tracing(source, source.episodes_in(range(episode, episode + 1)), names), 0
        for rows, columns in source.blocks(tracing.ids, list(tracing.homes), schema.lossy):
            tracing.see(rows, columns)
            done += len(rows)
        if done != len(self.take.ids):
            raise source.overtaken()
        return tracing.takes()[0]


class Known:
    """The takes that a store has had: from merges, or recorded by it or by the store it copies."""

    def __init__(self, store: Scan) -> None:
        self._store, self._history = store, store.history()
        self._new: dict[Origin, list[_Sighting]] = {}

    def take_new(self, source: Scan, records: Array) -> Array:
        """Those of some episodes that are not known. From now on they are."""
        takes = as_first_brought(source, records, outlines(source, records))
        seen = [_Sighting(take, source) for take in takes]
        rivals, kept = self._rivals({each.take.origin for each in seen}), []
        for at, each in enumerate(seen):
            origin = each.take.origin
            if not _is_among(each, [*rivals.get(origin, ()), *self._new.get(origin, ())]):
                self._new.setdefault(origin, []).append(each)
                kept.append(at)
        return records[kept]

    def _rivals(self, origins: Collection[Origin]) -> dict[Origin, list[_Sighting]]:
        store, rivals = self._store, dict[Origin, list[_Sighting]]()
        own = [episode for uid, episode in origins if uid == store.uid]
        recorded = outlines(store, store.episodes_in(range(min(own), max(own) + 1))) if own else []
        for take in (*self._history.brought_from(origins), *recorded):
            rivals.setdefault(take.origin, []).append(_Sighting(take, store))
        return rivals


def as_first_brought(source: Scan, records: Array, takes: list[Take]) -> list[Take]:
    """Those that a merge brought keep their identity, unless they came open and have gone on."""
    inherited = source.history().brought_as(records["id"])
    pairs = ((inherited.get(take.origin[1], take), take) for take in takes)
    return [first if len(first.ids) >= len(take.ids) else take for first, take in pairs]


def outlines(source: Scan, records: Array) -> list[Take]:
    """Takes without what only reading their values would tell."""
    if not len(records):
        return []
    ids, ends = source.steps(records["id"]).ids, np.cumsum(records["live"])
    if len(ids) != ends[-1]:
        raise source.overtaken()
    episodes, steps = records["id"].tolist(), np.split(ids, ends[:-1])
    files, births = source.files(ids, ends), source.births(records["id"])
    return [
        Take((source.uid, episode), steps[at], _UNREAD, {}, files[at], births[at])
        for at, episode in enumerate(episodes)
    ]


def _is_among(seen: _Sighting, rivals: list[_Sighting]) -> bool:
    """Values are read only if the episode's files have changed."""
    wider = [each for each in rivals if _may_contain(each.take, seen.take)]
    if seen.take.files and any(each.take.files == seen.take.files for each in wider):
        return True
    return any(
        _agree(known, seen.in_full(known.digests)) for known in map(_Sighting.in_full, wider)
    )


def _may_contain(known: Take, take: Take) -> bool:
    if known.birth and take.birth and known.birth != take.birth:
        return False
    at = known.ids.searchsorted(take.ids)
    return bool((known.ids.take(at, mode="clip") == take.ids).all())


def _agree(known: Take, take: Take) -> bool:
    """A take that has lost both steps and fields cannot be checked, and so counts as new."""
    if known.digests.keys() == take.digests.keys():
        return np.array_equal(known.marks[known.ids.searchsorted(take.ids)], take.marks)
    shared = known.digests.keys() & take.digests.keys()
    return bool(shared) and all(known.digests[home] == take.digests[home] for home in shared)


def _packet_digests(frames: Array) -> Array:
    return np.array([zlib.crc32(frame.packet) if frame else 0 for frame in frames], np.int64)
