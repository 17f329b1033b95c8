"""The population of a mix, in which each source makes its own share of a draw."""

from copy import copy
from functools import partial
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.kernels.rng import fractions
from diskreplay.multi.batches import merge, relabel
from diskreplay.multi.numbering import LOCAL, MAX_STORES, Numbering, apportion
from diskreplay.multi.progress import Owed
from diskreplay.multi.projection import Projection
from diskreplay.multi.union import Union
from diskreplay.sampling.cursor import Cursor
from diskreplay.sampling.population import SHIFT, Population
from diskreplay.sampling.turns import Turn
from diskreplay.store.connectors import Chain
from diskreplay.store.population import StorePopulation


class Blend(Union):
    """The union of the sources' stores."""

    shuffle, is_mixed = False, True

    def __init__(
        self,
        sources: list[Population],
        shares: Array,
        owed: Owed,
        numbering: Numbering,
        chain: Chain | None,
    ) -> None:
        self.shares, self.cursor, self.owed = shares, owed, owed.rows
        self.sources: list[Any] = [
            each.for_connectors() if isinstance(each, StorePopulation) and not chain else each
            for each in sources
        ]
        # For each source, the number that each of its stores has in the mix.
        self.numbers: list[dict[int, int]] = [{} for _ in sources]
        parts = {}
        for at, source in enumerate(self.sources):
            for own, part in (source.parts if isinstance(source, Union) else {0: source}).items():
                number = numbering.assign((at, own), own * len(sources) + at)
                self.numbers[at][own], parts[number] = number, part
        super().__init__(dict(sorted(parts.items())), chain, sources[0].draws, sources[0].sampler)
        self.links = [link for source in self.sources for link in source.links] + self.own_links

    def choose(self, request: Any, n: int, beta: Any) -> "_MixedDraw":
        if not self.shares.any():
            raise NotEnoughData("no source with a share has any of this view's episodes")
        due, counts = self.owed + n * self.shares, np.zeros(len(self.shares), np.int64)
        counts[self.shares > 0] = apportion(n, due[self.shares > 0])
        draws = {}
        for at in np.flatnonzero(counts).tolist():
            try:
                draws[at] = self.sources[at].choose(request, int(counts[at]), beta)
            except NotEnoughData as error:
                reason = f"source {at} of the mix cannot give its share: {error}"
                raise NotEnoughData(reason) from None
        self.owed[:] = due - counts
        return _MixedDraw(draws, counts, self.shuffled(n) if self.shuffle else None)

    def seek(self, turn: Turn) -> None:
        turns = turn.divided(self.shares)
        for source, own in zip(self.sources, turns, strict=True):
            source.seek(own)
        self.owed[:] = [len(own.items) for own in turns] - len(turn.items) * self.shares

    def mark(self) -> Any:
        return self.owed.tolist(), [source.mark() for source in self.sources]

    def rewind(self, mark: Any) -> None:
        self.owed[:] = mark[0]
        for source, own in zip(self.sources, mark[1], strict=True):
            source.rewind(own)

    def cursors(self) -> list[Cursor]:
        return [self.cursor, *(cursor for source in self.sources for cursor in source.cursors())]

    def drawers(self) -> list[Population]:
        return [drawer for source in self.sources for drawer in source.drawers()]

    def shuffled(self, count: int) -> Array:
        """The first source's generator shuffles, so a mix repeats whenever its sources do."""
        return fractions(self.draws.generator, count).argsort()

    def release(self) -> None:
        for source in self.sources:
            source.release()


class _MixedDraw:
    """As a `Draw`, of each source that gives any rows. `order` is that of a shuffled batch."""

    def __init__(self, draws: dict[int, Any], counts: Array, order: Array | None) -> None:
        self._draws, self._counts, self._order = draws, counts, order

    def keep(self, rows: Array) -> None:
        targets = np.arange(self._counts.sum()) if self._order is None else self._order
        is_kept = np.isin(targets, rows)
        own = np.split(is_kept, self._counts.cumsum()[:-1])
        self._draws = {at: draw for at, draw in self._draws.items() if own[at].any()}
        for at, draw in self._draws.items():
            draw.keep(np.flatnonzero(own[at]))
        self._order = None if self._order is None else rows.searchsorted(targets[is_kept])

    def fetch(self, blend: Blend) -> list[Any]:
        return [hold for holds in self._each("fetch", blend) for hold in holds]

    def read(self, blend: Blend, postponed: list[Any] | None) -> None:
        self._each("read", blend, postponed)

    def pin(self, blend: Blend, reserves: bool) -> None:
        self._each("pin", blend, reserves)

    def has_lost_steps(self, blend: Blend) -> bool:
        return any(self._each("has_lost_steps", blend))

    def connect(self, blend: Blend) -> Any:
        """Each source runs its own connectors, and then the mix runs its own on all the rows."""
        pieces: list[Any] = []
        for at, drawn in zip(self._draws, self._each("connect", blend), strict=True):
            translate = partial(_renumbered, blend.numbers[at])
            pieces += [relabel(b, translate) for b in (drawn if type(drawn) is list else [drawn])]
        if type(drawn) is list:
            order = range(len(pieces)) if self._order is None else self._order
            return blend.connect([pieces[row] for row in order])
        edges = np.cumsum([0, *(piece.size for piece in pieces)]).tolist()
        rows: list[Any] = list(map(slice, edges, edges[1:]))
        if self._order is not None:  # A connector may have changed the number of rows.
            order = self._order if len(self._order) == edges[-1] else blend.shuffled(edges[-1])
            rows = np.split(order, edges[1:-1])
        is_uneven = len({piece.ids.shape[1:] for piece in pieces}) > 1  # As groups may be.
        return blend.connect(merge(pieces, rows, is_uneven))

    def count(self, blend: Blend) -> None:
        self._each("count", blend)
        blend.cursor.delivered += blend.counts_uses
        for part in blend.parts.values():  # A writer saves the mix, even if it gave no row.
            part.state.is_dirty |= part.store.is_writable and blend.counts_uses

    def drop(self, blend: Blend) -> None:
        self._each("drop", blend)

    def _each(self, stage: str, blend: Blend, *arguments: Any) -> list[Any]:
        draws = self._draws.items()
        return [getattr(draw, stage)(blend.sources[at], *arguments) for at, draw in draws]


def projected(population: Any, projection: Projection) -> Population:
    if isinstance(population, StorePopulation):
        return projection.of(population)
    twin = copy(population)
    twin.parts = projection.of_all(population.parts)
    if isinstance(twin, Blend):
        twin.sources = [projected(source, projection) for source in twin.sources]
    return twin


def _renumbered(numbers: dict[int, int], ids: Array) -> Array:
    """Ids with other store numbers. Those of other stores, like padding, become -1."""
    table = np.full(MAX_STORES + 1, -1)
    table[list(numbers)] = list(numbers.values())
    new = table[np.maximum(ids >> SHIFT, -1)]
    return np.where(new < 0, -1, new << SHIFT | ids & LOCAL)


def own_ids(numbers: dict[int, int], ids: Array) -> Array:
    """A mix's ids as the source with these `numbers` knows them, or -1 if they are another's."""
    return _renumbered({number: own for own, number in numbers.items()}, ids)
