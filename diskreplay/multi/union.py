"""Several stores as one population.

Candidates are proposed over the whole set and rejected over the whole set, so a store's share of a
batch follows its eligible steps.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array, Batch, Episode, unflattened
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.index.records import SAMPLED
from diskreplay.index.sum_tree import SumTree
from diskreplay.kernels.rng import fractions
from diskreplay.multi.batches import merge, relabel
from diskreplay.multi.numbering import LOCAL, split, tagged
from diskreplay.multi.threads import Item, Result, each
from diskreplay.options import Prioritized, SamplerOption
from diskreplay.sampling.draw import Draw
from diskreplay.sampling.groups import GroupShape, Listing
from diskreplay.sampling.plan import Plan
from diskreplay.sampling.population import SHIFT, Masses, Population, Proposer
from diskreplay.sampling.reading import Reach, Reading
from diskreplay.sampling.state import DrawState
from diskreplay.schema.facts import Facts, Joining
from diskreplay.schema.field import Field
from diskreplay.schema.schema import Schema
from diskreplay.store import connectors
from diskreplay.store.population import StorePopulation, connect

# Each store's part of a set or of a view, by rising number.
Parts = dict[int, StorePopulation]

_COLUMNS = {"id": "i8", "length": "i8", "ended": "O", "stream": "O", "metadata": "O", "store": "O"}


class _Forest(NamedTuple):
    """The masses of several stores."""

    trees: dict[int, SumTree]
    least: float

    def leaves(self, places: Array) -> Array:
        result = np.empty(len(places))
        for number, rows, positions in split(places):
            result[rows] = self.trees[number].leaves(positions)
        return result


class Union(Population):
    """Good until a store changes. A connector's reader has no `chain`."""

    parts: Parts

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
        self._groups: dict[str, Listing] = {}

    @property
    def sampler(self) -> SamplerOption:
        return self._sampler

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def schema(self) -> Schema:
        return next(iter(self._filled().values())).schema

    @cached_property
    def joining(self) -> Joining:
        return Joining([Facts(part.state.metadata) for part in self.parts.values()], self.fields())

    def fields(self) -> dict[str, Field]:
        return next((part.fields() for part in self.parts.values() if part.state.schema), {})

    def gather(self, own: Callable[[StorePopulation], Array]) -> Array:
        pieces = (tagged(number, own(part)) for number, part in self.parts.items())
        return np.concatenate([np.zeros(0, np.int64), *pieces])

    def translate(self, values: Array, own: Callable[[StorePopulation, Array], Array]) -> Array:
        result = np.full(len(values), -1)
        for number, rows, local in split(values):
            if number in self.parts:
                result[rows] = tagged(number, own(self.parts[number], local))
        return result

    def episodes(
        self, records: Array, own: Callable[[StorePopulation, int], Episode]
    ) -> list[Episode]:
        pieces, episodes = list(split(records)), {}
        found = self.each(lambda p: self.parts[p[0]].episodes(p[2], own), pieces)
        for (number, rows, _), some in zip(pieces, found, strict=True):
            for row, episode in zip(rows.tolist(), some, strict=True):
                episodes[row] = relabel(episode, partial(tagged, number))
                episodes[row].metadata = self._in_the_whole(number, episode.metadata)
        return [episodes[row] for row in range(len(records))]

    def find(self, ids: Array) -> Array:
        return self.translate(ids, StorePopulation.find)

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
        return self.translate(own, StorePopulation.at_ranks)

    def masses(
        self, option: Prioritized | None, reach: Reach | None = None
    ) -> tuple[Masses, Proposer | None]:
        parts = self.parts
        trees = {n: part.masses(option, reach)[0] for n, part in parts.items() if len(part.index)}
        totals = {n: tree.total for n, tree in trees.items() if tree.total and parts[n].size}
        propose = self._proposer(totals, lambda n, own: trees[n].find(own)) if totals else None
        return _Forest(trees, min(tree.least for tree in trees.values())), propose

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

    def draw_groups(self, by: str, n: int, shape: GroupShape) -> Array:
        if shape.is_oldest:
            raise UsageError(
                "order='oldest' needs one store, as the steps of a set have no common age; a mix "
                "takes the oldest groups of each of its sources"
            )
        if not (isinstance(by, str) and by in self._groups):
            self._groups[by] = self._list_groups(by)
        return self._groups[by].draw(self.draws.generator, n, shape)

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

    def episode_table(self) -> dict[str, Array]:
        tables = [{name: np.zeros(0, dtype) for name, dtype in _COLUMNS.items()}]
        for number, part in self.parts.items():
            table = part.episode_table()
            store = np.full(len(table["id"]), part.store.backend.url, object)
            for row, metadata in enumerate(table["metadata"]):
                table["metadata"][row] = self._in_the_whole(number, metadata)
            tables.append(table | {"id": tagged(number, table["id"]), "store": store})
        return {name: np.concatenate([table[name] for table in tables]) for name in _COLUMNS}

    def choose(self, request: Any, n: int, beta: Any) -> Any:
        return Draw(self, request, n, beta)

    def connect(self, drawn: Any) -> Any:
        return connect(self.own_links, drawn)

    def count_uses(self, places: Array, ids: Array | None) -> None:
        self.draws.delivered += self.counts_uses
        numbers, counts = np.unique(places[places >= 0] >> SHIFT, return_counts=True)
        for number, count in zip(numbers, counts, strict=True) if self.counts_uses else ():
            if number in self.parts:
                self.parts[number].index.counters[SAMPLED] += count

    def each(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Do some work for each store."""
        return each(work, items, self._side_by_side)

    @cached_property
    def _ranks(self) -> dict[int, int]:
        return {number: rank for rank, number in enumerate(self.parts)}

    def _in_the_whole(self, number: int, metadata: Any) -> Any:
        """An episode states what its store disputes with another."""
        whole = self.joining.episode(self._ranks[number], metadata)
        return metadata if whole is metadata else deepcopy(whole)

    def _filled(self) -> Parts:
        """The parts whose store has had a step. There is at least one."""
        filled = {number: part for number, part in self.parts.items() if part.state.schema}
        if not filled:
            raise NotEnoughData("the stores have no steps yet")
        return filled

    def _list_groups(self, by: str) -> Listing:
        """A value that several stores hold is one group."""
        parts, places, codes, values = self._filled(), [], [], dict[bytes, int]()
        found = self.each(lambda part: part.groups(by), list(parts.values()))
        for number, groups in zip(parts, found, strict=True):
            shared = [values.setdefault(value, len(values)) for value in groups.values]
            positions = groups.scope.positions(groups.index)
            places.append(tagged(number, positions))
            codes.append(np.array(shared, np.int32)[groups.codes_at(positions)])
        return Listing.of(np.concatenate(places), np.concatenate(codes), len(values))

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
