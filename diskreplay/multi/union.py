"""Several stores as one population.

An id, a place or a record is *tagged* with its store's number. Candidates are proposed over the
whole set and rejected over the whole set, so a store's share of a batch follows its eligible steps.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from diskreplay.batch import Array, Batch, Episode, unflattened
from diskreplay.conditions import Conditions
from diskreplay.errors import NotEnoughData, SchemaError
from diskreplay.index.priorities import Scale
from diskreplay.index.records import SAMPLED
from diskreplay.kernels.rng import fractions
from diskreplay.multi.batches import merge, relabel
from diskreplay.multi.numbering import LOCAL, SHIFT, split, tagged
from diskreplay.options import SamplerOption
from diskreplay.sampling.draw import Draw
from diskreplay.sampling.groups import Groups
from diskreplay.sampling.plan import Plan
from diskreplay.sampling.population import Masses, Population, Proposer
from diskreplay.sampling.reading import Fields, Reach, Reading
from diskreplay.sampling.state import Ceiling, DrawState
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema
from diskreplay.store import connectors
from diskreplay.store.matcher import doubt_about
from diskreplay.store.population import StorePopulation, connect

Item = TypeVar("Item")
Result = TypeVar("Result")
# Each store's part of a set or of a view, by rising number.
Parts = dict[int, StorePopulation]

_MOST_THREADS = 32
_COLUMNS = {"id": "i8", "length": "i8", "ended": "O", "stream": "O", "metadata": "O", "store": "O"}


class Union(Population):
    """Good until a store changes. A connector's reader has no `chain`."""

    def __init__(
        self, parts: Parts, chain: connectors.Chain | None, draws: DrawState, sampler: SamplerOption
    ) -> None:
        self.parts, self.draws, self._sampler = parts, draws, sampler
        self.links = self.own_links = chain.on_sample if chain else []
        self.counts_uses = chain is not None
        stores = {part.store for part in parts.values()}
        # A store may be used from one thread at a time.
        self._side_by_side = len(stores) == len(parts) and not all(
            store.backend.is_local for store in stores
        )
        self._groups: dict[str, Groups] = {}

    @property
    def sampler(self) -> SamplerOption:
        return self._sampler

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def schema(self) -> Schema:
        return next(iter(self._filled().values())).schema

    def fields(self) -> dict[str, Field]:
        return next((part.fields() for part in self.parts.values() if part.state.schema), {})

    def ids(self) -> Array:
        return self._joined(StorePopulation.ids)

    def largest_id(self) -> int:
        return max((n << SHIFT | part.largest_id() for n, part in self.parts.items()), default=0)

    def find(self, ids: Array) -> Array:
        return self._translated(ids, StorePopulation.find)

    def proposer(self) -> Proposer:
        scopes = {n: scope for n, part in self.parts.items() if (scope := part.scope).size}
        spans = {n: s.hi - s.lo if s.members is None else s.size for n, s in scopes.items()}

        def locate(number: int, shares: Array) -> Array:
            offsets = np.minimum((shares * spans[number]).astype(np.int64), spans[number] - 1)
            scope = scopes[number]
            return scope.lo + offsets if scope.members is None else scope.members[offsets]

        return self._proposer(spans, locate)

    def at_ranks(self, ranks: Array) -> Array:
        numbers = np.array(list(self.parts))
        starts = np.cumsum([0, *(part.size for part in self.parts.values())])
        chosen = np.searchsorted(starts, ranks, "right") - 1
        own = numbers[chosen] << SHIFT | ranks - starts[chosen]
        return self._translated(own, StorePopulation.at_ranks)

    def masses(self, alpha: float, eps: float) -> Masses:
        indexes = {number: part.index for number, part in self.parts.items() if len(part.index)}
        trees = {number: index.priorities.tree(alpha, eps) for number, index in indexes.items()}
        totals = {n: tree.total for n, tree in trees.items() if tree.total and self.parts[n].size}

        def of(places: Array) -> Array:
            result = np.empty(len(places))
            for number, rows, positions in split(places):
                result[rows] = trees[number].leaves(positions)
            return result

        def locate(number: int, shares: Array) -> Array:
            return trees[number].find(shares)

        least = min(tree.least for tree in trees.values())
        return of, least, self._proposer(totals, locate) if totals else None

    def ceiling(self) -> Ceiling:
        return {number: part.ceiling() for number, part in self.parts.items()}

    def ranked(self, key: int, ceiling: Ceiling, start: int, stop: int) -> Array:
        """Stores share their own ids, so each ranks them by a key of its own."""
        assert isinstance(ceiling, dict)
        found = [np.empty((2, 0), np.int64)]
        for number, part in self.parts.items():
            found.append(part.ranked(key ^ (number << SHIFT), ceiling.get(number, 0), start, stop))
            found[-1][1] = tagged(number, found[-1][1])
        return np.concatenate(found, axis=1)

    def id_spans(self) -> list[tuple[int, int]]:
        return [
            (number << SHIFT | start, number << SHIFT | stop)
            for number, part in self.parts.items()
            for start, stop in part.id_spans()
        ]

    def ids_within(self, spans: Array) -> list[Array]:
        found = [np.zeros(0, np.int64)] * len(spans)
        pieces = [piece for piece in split(spans[:, 0]) if piece[0] in self.parts]
        own = self.each(lambda p: self.parts[p[0]].ids_within(spans[p[1]] & LOCAL), pieces)
        for (number, rows, _), lists in zip(pieces, own, strict=True):
            for row, ids in zip(rows.tolist(), lists, strict=True):
                found[row] = tagged(number, ids)
        return found

    def allow(self, reach: Reach) -> None:
        for part in self.parts.values() if reach.back or reach.ahead else ():
            part.allow(reach)

    def is_whole(self, places: Array, reach: Reach) -> Array:
        marks = np.zeros(len(places), bool)
        for number, rows, positions in split(places):
            if number >= 0:
                marks[rows] = self.parts[number].is_whole(positions, reach)
        return marks

    def eligible(self, reach: Reach) -> Array:
        return self._joined(lambda part: part.eligible(reach))

    def eligible_proposer(self, reach: Reach, scale: Scale | None) -> Proposer | None:
        trees = {n: part.eligible_tree(reach, scale) for n, part in self.parts.items() if part.size}
        totals = {number: tree.total for number, tree in trees.items() if tree.total}
        return self._proposer(totals, lambda n, shares: trees[n].find(shares)) if totals else None

    def least_eligible(self, reach: Reach, scale: Scale) -> float:
        return min(part.least_eligible(reach, scale) for part in self.parts.values() if part.size)

    def groups(self, by: str) -> Groups:
        """A value that several stores hold is one group."""
        if not (isinstance(by, str) and by in self._groups):
            parts = self._filled()
            found = self.each(lambda part: part.groups(by), list(parts.values()))
            places = [tagged(n, groups.members) for n, groups in zip(parts, found, strict=True)]
            self._groups[by] = Groups.merged(found, np.concatenate(places))
        return self._groups[by]

    def plan(self, reading: Reading) -> Plan:
        return next(iter(self._filled().values())).plan(reading)

    def walk(self, starts: Array, reach: Reach) -> Array:
        places = np.empty((len(starts), reach.back + 1 + reach.ahead), np.int64)
        for number, rows, positions in split(starts):
            places[rows] = tagged(number, self.parts[number].walk(positions, reach))
        return places

    def read(self, places: Array, reading: Reading) -> Batch:
        def read_piece(piece: tuple[int, Array, Array]) -> Batch:
            positions = np.where(piece[2] == LOCAL, -1, piece[2])
            return relabel(self.parts[piece[0]].read(positions, reading), partial(tagged, piece[0]))

        # Padding joins one of the stores that are read, as any gives blanks for it.
        host = max(int(places.max(initial=-1)) >> SHIFT, next(iter(self._filled())))
        flat = np.where(places >= 0, places, host << SHIFT | LOCAL).ravel()
        pieces = list(split(flat)) or [(host, flat, flat)]
        batch = merge(self.each(read_piece, pieces), [rows for _, rows, _ in pieces])
        return batch if places.ndim == 1 else unflattened(batch, places.shape)

    def fetch(self, places: Array, reading: Reading) -> list[Any]:
        pieces = list(split(places[places >= 0]))
        holds = self.each(lambda piece: self.parts[piece[0]].fetch(piece[2], reading), pieces)
        return [hold for own in holds for hold in own]

    def hold(self, ids: Array, names: list[str], reach: Reach | None) -> object:
        pieces = [piece for piece in split(ids) if piece[0] in self.parts]
        return self.each(lambda piece: self.parts[piece[0]].hold(piece[2], names, reach), pieces)

    def stores(self) -> list[Any]:
        return [part.store for part in self.parts.values()]

    def episode_records(self, whole: bool = False) -> Array:
        return self._joined(lambda part: part.episode_records(whole))

    def episode_count(self) -> int:
        return sum(part.episode_count() for part in self.parts.values())

    def find_episodes(self, ids: Array, anywhere: bool = False) -> Array:
        return self._translated(ids, lambda part, own: part.find_episodes(own, anywhere))

    def episode_ids(self) -> Array:
        return self._joined(StorePopulation.episode_ids)

    def match_episodes(self, where: Conditions) -> Array:
        return self._joined(lambda part: part.match_episodes(where))

    def doubt_about(self, where: Conditions) -> str | None:
        return doubt_about([part.state for part in self.parts.values()], where)

    def episode_table(self) -> dict[str, Array]:
        tables = [{name: np.zeros(0, dtype) for name, dtype in _COLUMNS.items()}]
        for number, part in self.parts.items():
            table = part.episode_table()
            store = np.full(len(table["id"]), part.store.backend.url, object)
            tables.append(table | {"id": tagged(number, table["id"]), "store": store})
        return {name: np.concatenate([table[name] for table in tables]) for name in _COLUMNS}

    def episode_places(self, records: Array) -> Array:
        pieces = split(records)
        places = [tagged(n, self.parts[n].episode_places(own)) for n, _, own in pieces]
        return np.concatenate([records[:0], *places])

    def read_episodes(self, records: Array) -> list[Episode]:
        pieces, episodes = list(split(records)), {}
        found = self.each(lambda piece: self.parts[piece[0]].read_episodes(piece[2]), pieces)
        for (number, rows, _), own in zip(pieces, found, strict=True):
            for row, episode in zip(rows.tolist(), own, strict=True):
                episodes[row] = relabel(episode, partial(tagged, number))
        return [episodes[row] for row in range(len(records))]

    def look_up_episode(self, record: int, fields: Fields, is_scan: bool) -> Episode:
        episode = self.parts[record >> SHIFT].look_up_episode(record & LOCAL, fields, is_scan)
        return relabel(episode, partial(tagged, record >> SHIFT))

    def choose(self, request: Any, n: int, beta: Any) -> Any:
        return Draw(self, request, n, beta)

    def connect(self, drawn: Any) -> Any:
        return connect(self.own_links, drawn)

    def count_uses(self, places: Array, ids: Array | None) -> None:
        numbers, counts = np.unique(places[places >= 0] >> SHIFT, return_counts=True)
        for number, count in zip(numbers, counts, strict=True) if self.counts_uses else ():
            if number in self.parts:
                self.parts[number].index.counters[SAMPLED] += count

    def each(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Do some work for each store."""
        return each(work, items, self._side_by_side)

    def _filled(self) -> Parts:
        """The parts whose store has had a step. There is at least one."""
        filled = {number: part for number, part in self.parts.items() if part.state.schema}
        if not filled:
            raise NotEnoughData("the stores have no steps yet")
        return filled

    def _joined(self, own: Callable[[StorePopulation], Array]) -> Array:
        pieces = (tagged(number, own(part)) for number, part in self.parts.items())
        return np.concatenate([np.zeros(0, np.int64), *pieces])

    def _translated(self, values: Array, own: Callable[[StorePopulation, Array], Array]) -> Array:
        """What each value's store makes of it, or -1 if it has none."""
        result = np.full(len(values), -1)
        for number, rows, local in split(values):
            if number in self.parts:
                result[rows] = tagged(number, own(self.parts[number], local))
        return result

    def _proposer(self, masses: dict[int, Any], locate: Callable[[int, Array], Array]) -> Proposer:
        """Proposes a store in proportion to its mass, and then a position in it."""
        numbers, sizes = np.array(list(masses)), np.array(list(masses.values()), np.float64)
        edges, generator = np.cumsum(sizes / sizes.max()), self.draws.generator

        def propose(count: int) -> Array:
            chosen = np.searchsorted(edges[:-1], fractions(generator, count) * edges[-1], "right")
            shares, places = fractions(generator, count), np.empty(count, np.int64)
            for number, rows, _ in split(numbers[chosen] << SHIFT):
                places[rows] = tagged(number, locate(number, shares[rows]))
            return places

        return propose


def each(work: Callable[[Item], Result], items: Sequence[Item], remote: bool) -> list[Result]:
    """Buckets are asked side by side, so that a call waits for one round trip and not for many."""
    if not remote or len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(min(len(items), _MOST_THREADS), "diskreplay-many") as pool:
        return list(pool.map(work, items))


def require_same_fields(parts: Iterable[StorePopulation]) -> None:
    """Compression may differ, and a store with no step yet fits any other."""
    known = [part for part in parts if part.state.schema]
    for part in known[1:]:
        first, fields = known[0].schema.fields, part.schema.fields
        for name in () if _layout(first) == _layout(fields) else first | fields:
            a, b = (_describe(each.get(name)) for each in (first, fields))
            if a != b:
                raise SchemaError(
                    f"the stores' schemas differ: field {name!r} is {a} in "
                    f"{known[0].store.backend.url}, and {b} in {part.store.backend.url}"
                )


def _layout(fields: dict[str, Field]) -> dict[str, object]:
    """Far quicker to make than descriptions, and a set compares them whenever a store changes."""
    return {name: (field.dtype, field.shape) for name, field in fields.items()}


def _describe(field: Field | None) -> str:
    return "absent" if field is None else f"{field.dtype.name} of shape {field.shape}"
