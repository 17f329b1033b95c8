"""What is left of a store whose newest commit cannot be loaded: its objects, and what they say.

A delta names records by position, which means nothing once a commit before it is lost. But it holds
those records whole, ids included, so each intact part is still evidence.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay.backends.backend import Backend
from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.health.remains import UNREADABLE, last_of_each, remains_of, squeezed
from diskreplay.index import records as r
from diskreplay.index.table import Table
from diskreplay.schema.schema import Schema
from diskreplay.storage import labels
from diskreplay.storage.catalog import Catalog, Segment
from diskreplay.storage.commit import Commit
from diskreplay.storage.labels import Label
from diskreplay.storage.ledger import Ledger
from diskreplay.storage.log import Log
from diskreplay.storage.pages import Shelf
from diskreplay.storage.tail import TAIL
from diskreplay.store import checkpoints, manifest
from diskreplay.store.config import Config

UNKNOWN = -2

# `previous` is the id of the stream's step before: -1 if that is gone, or UNKNOWN.
SIGHTING = np.dtype(
    [("id", "<i8"), ("episode", "<i8"), ("row", "<i8"), ("previous", "<i8"), ("flags", "u1")]
)

_STEPS = Table("steps", r.STEP, None)
_EPISODES = Table("episodes", r.EPISODE, None)


class Inventory:
    """The commits, labels and segments that can still be read.

    Attributes:
        commits: those whose headers are intact, by number.
        about: the newest header or label that describes the store: its uid, config and schema.
        catalog: every segment that a label or a commit lists, and that has any object left.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.commits: dict[int, Commit] = {}
        self.labels: dict[int, Label] = {}
        log = Log(backend)
        for number in log.numbers():
            with suppress(CorruptionError):
                self.commits[number] = next(log.read(number, number))
        for number in sorted(checkpoints.numbered(backend, labels.LABELS).values()):
            with suppress(CorruptionError):
                self.labels[number] = labels.read(backend, number)
        self.shelf = Shelf(backend)
        for commit in self.commits.values():
            with suppress(*UNREADABLE):
                self.shelf = Shelf(backend, commit.header["pages"])
        self.about, self.schema, self.catalog = self._describe()
        self.labels = {
            number: label
            for number, label in self.labels.items()
            if label.about.get("store") == self.about.get("store")
        }
        self._list_segments()

    def ledger(self, name: str) -> dict[str, Any]:
        """A ledger as all the commits tell it, those of older chains included."""
        return salvaged_ledger(name, self.shelf, list(self.commits.values()))

    def _accounts(self) -> list[dict[str, Any]]:
        """Headers, then labels, each newest first."""
        headers = [commit.header for commit in reversed(self.commits.values())]
        return [*headers, *(label.about for label in reversed(self.labels.values()))]

    def _describe(self) -> tuple[dict[str, Any], Schema | None, Catalog]:
        described: tuple[dict[str, Any], Schema | None, Catalog] = {}, None, Catalog(self.shelf)
        for about in self._accounts():
            with suppress(*UNREADABLE):
                Config.from_json(about["config"])
                schema = about["schema"] and manifest.checked_schema(about["schema"], None)
                catalog = Catalog(self.shelf)
                catalog.load_layout(about["layout"], schema)
                if schema:
                    return about, schema, catalog
                described = described if described[0] else (about, None, catalog)
        return described

    def _list_segments(self) -> None:
        catalog, present = self.catalog, self.backend.list().keys()
        for about in self._accounts():  # An array is laid out when it is first sealed.
            with suppress(*UNREADABLE):
                other = Catalog()
                other.load_layout(about["layout"], self.schema)
                if other.segment_rows == catalog.segment_rows:
                    catalog.specs = other.specs | catalog.specs
                    catalog.homes = other.homes | catalog.homes
                    for path, number in other.next_shard.items():
                        catalog.next_shard[path] = max(number, catalog.next_shard.get(path, 0))
        listings = [label.about["segment"] for label in self.labels.values()]
        for number, listing in enumerate([*listings, *self.ledger("segments").values()]):
            with suppress(*UNREADABLE):
                segment = Segment.from_json(listing)
                is_new = segment.number not in catalog.segments
                # A label may be older than a field.
                manifest.check_segment(
                    catalog, segment, self.schema if number < len(listings) else None
                )
                if is_new and present & set(catalog.keys_of(segment)):
                    catalog.add(segment)


class Evidence:
    """Each list is in order of time, so the last word on an id counts.

    Attributes:
        values: for each other table with a record a step, ids and their values.
        tails: commits that hold steps' values, with those steps' ids.
        complete_below: a step with a lower id that was never sighted is not live.
        dead_below: no step with a lower id is live.
        is_complete: no word on any step has been lost.
    """

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self.sightings = [np.zeros(0, SIGHTING)]
        self.episodes = [np.zeros(0, r.EPISODE)]
        self.values: dict[str, list[tuple[Array, Array]]] = {name: [] for name in tables}
        self.tails: list[tuple[Commit, Array]] = []
        self.complete_below = self.dead_below = 0
        self.is_complete = True
        self._tables = tables
        self._ids = np.zeros(0, np.int64)  # By position, with -1 where unknown.
        self._squeezed = 0  # How many records had been squeezed out when `_ids` held.
        self._is_in_step = True  # Whether `_ids` holds for the commit before the next.

    def add(self, commit: Commit | None) -> None:
        """Take in the chain's next commit, or note that its header is lost."""
        if commit is None:
            self._is_in_step = self.is_complete = False
            return
        try:
            self._add_steps(commit)
        except UNREADABLE:
            self._is_in_step = self.is_complete = False
        for part in ("changed", "added"):
            with suppress(*UNREADABLE):
                self.episodes.append(_EPISODES.encoding.records_in(commit, part))
        for name in self._tables if self._is_in_step else ():
            self.values[name] += self._values(self._tables[name], commit)

    def add_paged(self, chain: Sequence[Commit | None], shelf: Shelf) -> None:
        """Take in the whole chain of a paged index, whose positions seldom move."""
        commits = list(filter(None, chain))
        steps = remains_of(Table("steps", r.STEP, None, (), shelf), commits, True)
        episodes = remains_of(Table("episodes", r.EPISODE, None, (), shelf), commits, False)
        self.episodes.append(episodes.records)

        def ids_at(positions: Array) -> Array:
            ids, (found, at) = np.full(len(positions), -1), look_up(steps.positions, positions)
            ids[found] = steps.records["id"][at]
            return ids

        self.sightings.append(_sighted(steps.records, ids_at))
        for name, like in self._tables.items():
            table = Table(name, like.data.dtype, None, like.data.shape[1:], shelf)
            positions, records, is_whole = remains_of(table, commits, True)
            if is_whole and all(chain):  # Then what nothing tells of has never been set.
                self.values[name].append((steps.records["id"], like.blank(len(steps.records))))
            self.values[name].append((ids_at(positions), records))
        for commit in commits:
            with suppress(*UNREADABLE):
                self._note_tail(commit, _STEPS.encoding.records_in(commit, "added"))
        index = commits[-1].header["index"]
        self.dead_below = int(ids_at(np.array([index["paged"].get("steps", 0)]))[0])
        self.is_complete = steps.is_whole and all(chain)
        self.complete_below = int(index["counters"]["next_id"]) * self.is_complete

    def _note_tail(self, commit: Commit, added: Array) -> None:
        if commit.has("tail/slots"):
            in_tail = (added["flags"] & r.LIVE != 0) & (added["row"] >= TAIL)
            count = commit.sizes("tail/slots")[1] // 8  # After a squeeze, older ones come first.
            self.tails.append((commit, added["id"][in_tail][-count:]))

    def _add_steps(self, commit: Commit) -> None:
        count = commit.header["index"]["tables"]["steps"]
        start = count - (
            commit.sizes("steps/added")[1] // _STEPS.record_bytes
            if commit.has("steps/added")
            else 0
        )
        if not 0 <= start <= count <= commit.header["index"]["counters"]["added"] + 2**24:
            raise ValueError("its counts disagree")
        ids = np.concatenate([self._older_ids(commit, start), np.full(count - start, -1)])
        changed, added = self._part(commit, "changed"), self._part(commit, "added")
        if len(changed):
            with suppress(*UNREADABLE):
                ids[_STEPS.encoding.changed_by(commit)] = changed["id"]
        ids[count - len(added) :] = added["id"]
        self.sightings += [_sighted(changed, ids.take), _sighted(added, ids.take)]
        self._ids, self._squeezed, self._is_in_step = ids, squeezed(commit), True
        self._note_tail(commit, added)
        if self.is_complete:
            self.complete_below = int(commit.header["index"]["counters"]["next_id"])

    def _older_ids(self, commit: Commit, count: int) -> Array:
        """The ids at the positions that a commit inherits. Those that it squeezes out are dead."""
        with suppress(*UNREADABLE):
            ids = self._ids
            if self._is_in_step and commit.has("steps/kept"):
                kept = np.unpackbits(commit.blob("steps/kept"), count=len(ids)).view(bool)
                dead = np.zeros(np.count_nonzero(ids[~kept] >= 0), SIGHTING)
                dead["id"], dead["previous"] = ids[~kept & (ids >= 0)], UNKNOWN
                self.sightings.append(dead)
                ids = ids[kept]
            if self._is_in_step and len(ids) == count:
                return ids
        self.is_complete = False
        ids = self._ids[:count] if squeezed(commit) == self._squeezed else self._ids[:0]
        return np.concatenate([ids, np.full(count - len(ids), -1)])

    def _part(self, commit: Commit, part: str) -> Array:
        try:
            return _STEPS.encoding.records_in(commit, part)
        except UNREADABLE:
            self.is_complete = False
            return np.zeros(0, r.STEP)

    def _values(self, table: Table, commit: Commit) -> Iterator[tuple[Array, Array]]:
        with suppress(*UNREADABLE):
            changed = table.encoding.records_in(commit, "changed")
            yield self._ids[table.encoding.changed_by(commit).reshape(len(changed))], changed
        with suppress(*UNREADABLE):
            added = table.encoding.records_in(commit, "added")
            yield self._ids[len(self._ids) - len(added) :].reshape(len(added)), added


def salvaged_ledger(name: str, shelf: Shelf, commits: Sequence[Commit | None]) -> dict[str, Any]:
    ledger = Ledger(name, shelf, is_numbered=name in ("segments", "episodes", "streams"))
    for commit in filter(None, commits):
        with suppress(*UNREADABLE):
            ledger.apply(commit)
    return ledger.salvage()


def look_up(known: Array, wanted: Array) -> tuple[Array, Array]:
    """Which of the wanted ids are known, and where each of those occurs last."""
    last = last_of_each(known)
    at = np.searchsorted(known[last], wanted)
    found = np.append(known[last], -1)[at] == wanted
    found &= at < len(last)
    return found, last[at[found]]


def _sighted(steps: Array, ids_at: Callable[[Array], Array]) -> Array:
    sightings = np.zeros(len(steps), SIGHTING)
    for name in ("id", "episode", "row", "flags"):
        sightings[name] = steps[name]
    is_live = steps["flags"] & r.LIVE != 0
    has_none = (steps["before"] < 0) | (steps["flags"] & r.GAP_BEFORE != 0)
    previous = ids_at(np.where(is_live & ~has_none, steps["before"], 0))
    sightings["previous"] = np.where(has_none, -1, np.where(previous < 0, UNKNOWN, previous))
    sightings["previous"][~is_live] = UNKNOWN
    return sightings
