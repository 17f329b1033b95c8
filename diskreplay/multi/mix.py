"""`mix`, which draws each batch from several sources in fixed shares."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from copy import copy, deepcopy
from functools import partial
from typing import Annotated, Any, cast

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.kernels.rng import derive_seed, fractions
from diskreplay.kernels.signals import Shield
from diskreplay.multi.batches import merge, relabel
from diskreplay.multi.numbering import LOCAL, MAX_STORES, Numbering, apportion
from diskreplay.multi.progress import MixProgress, Owed
from diskreplay.multi.projection import Projection, checked_field_names
from diskreplay.multi.store_set import StoreSet
from diskreplay.multi.union import Union
from diskreplay.reading.source import (
    Result,
    Source,
    attempt,
    frozen,
    narrow,
    progress_of,
    run,
    whole,
)
from diskreplay.sampling.cursor import Cursor
from diskreplay.sampling.keeper import keep
from diskreplay.sampling.population import SHIFT, Population
from diskreplay.sampling.progress import Progress
from diskreplay.sampling.reading import Fields
from diskreplay.sampling.scope import Subset
from diskreplay.sampling.turns import Turn
from diskreplay.store.connectors import Chain
from diskreplay.store.population import StorePopulation

__all__ = ["Mix", "mix"]

_MAX_SOURCES = 64


def mix(
    sources: Iterable[Annotated[Source[Any], "Buffer | View | Many | Mix"]],
    shares: Iterable[float] | None = None,
    shuffle: bool = False,
    *,
    fields: Fields = None,
) -> "Mix":
    """Combine sources so that each gives a fixed share of every batch, however large it is.

    Args:
        sources: 1 to 64 buffers, views or sets. Each uses its own sampler and runs its own
            connectors.
        shares: a number for each source, in any unit. By default they are equal.
        shuffle: put a batch's rows in random order. By default they come source by source.
        fields: read only these fields, so that only they must agree. Floats take the widest type.

    Returns: the `Mix`.

    Raises: `SchemaError` if the sources' fields differ; `UsageError` if the shares are negative,
    all 0, or not one for each source.
    """
    return _checked_mix(sources, shares, bool(shuffle), checked_field_names(fields))


def mix_of_steps(sources: list[Source[Any]], shares: list[Any]) -> "Mix":
    """One that reads no field, so that its sources need agree on nothing."""
    return _checked_mix(sources, shares, True, [])


def by_source(mix: "Mix", steps: Batch) -> Iterator[tuple[int, Source[Any], Array, Batch]]:
    """Each source's place, its rows among some of a mix's steps, and the ids that it gives them."""
    tables = run(mix, lambda population: cast(_Mixture, population).numbers)
    for at, (source, numbers) in enumerate(zip(mix._sources, tables, strict=True)):  # noqa: SLF001
        own, rows = Batch(), np.flatnonzero((ids := _own_ids(numbers, steps.ids)) >= 0)
        own.ids, own.episode_ids = ids[rows], _own_ids(numbers, steps.episode_ids[rows])
        if len(rows):
            yield at, source, rows, own


def _checked_mix(sources: Any, shares: Any, shuffle: bool, fields: list[str] | None) -> "Mix":
    is_list = isinstance(sources, Iterable) and not isinstance(sources, str)
    listed = list(sources) if is_list else []
    if not 0 < len(listed) <= _MAX_SOURCES:
        raise UsageError(f"mix takes a list of 1 to {_MAX_SOURCES} sources, not {sources!r:.80}")
    for source in listed:
        if not isinstance(source, Source):
            raise UsageError(f"mix takes what dr.open or dr.open_many gives, not {source!r:.80}")
    given = [1] * len(listed) if shares is None else shares
    values = checks.numbers("shares", given, "fiu", "numbers").astype(np.float64)
    if values.shape != (len(listed),):
        raise UsageError(f"mix needs one share for each of {len(listed)} sources, not {shares!r}")
    if not (values.min() >= 0 and 0 < values.sum() < np.inf):
        raise UsageError(f"shares must be finite, not negative and not all 0, not {shares!r}")
    result = Mix(listed, values, Numbering(), Chain(), shuffle, fields)
    run(result, lambda _: keep(progress_of(result)))  # It refuses sources whose fields differ.
    return result


class Mix(StoreSet["Mix"]):
    """Several sources that are sampled in fixed shares, or a view of them. Get one from `mix`.

    It supports `len` and `with`, and has ids of its own. If one source cannot give its share, a
    sampling call raises `NotEnoughData`, and samples from none.
    """

    def __init__(
        self,
        sources: list[Source[Any]],
        shares: Array,
        numbering: Numbering,
        chain: Chain | None,
        shuffle: bool,
        fields: list[str] | None,
    ) -> None:
        self._sources, self._numbering, self._chain = sources, numbering, chain
        self._shuffle, self._chosen = shuffle, fields
        self._shares = shares / (shares.sum() or 1)
        self._owed = Owed(len(sources))
        self._schemas: list[object] = []
        self._projection: Projection | None = None
        self._closed = False

    def flush(self) -> None:
        """Commit each source that is a writer."""
        for source in self._open_sources():
            source.flush()

    def refresh(self) -> bool:
        """Catch each source up with its newest commit.

        Returns: whether any source changed.
        """
        return sum(source.refresh() for source in self._open_sources()) > 0

    def close(self) -> None:
        """Close the mix. Its sources stay open."""
        self._closed = True

    def __repr__(self) -> str:
        return f"<diskreplay mix of {self._sources}, in shares {self._shares.round(4).tolist()}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_schemas": [], "_projection": None, "_known_progress": None}

    def _run(self, call: Callable[[Population], Result]) -> Result:
        """Runs inside a call on every source, so each one rewinds if any of them fails."""
        with Shield(), _turn[0]:
            return run(self._open_sources()[0], partial(self._enter, call, []))

    def _enter(
        self, call: Callable[[Population], Result], entered: list[Population], last: Population
    ) -> Result:
        entered = [*entered, last]
        if len(entered) < len(self._sources):
            return run(self._sources[len(entered)], partial(self._enter, call, entered))
        mixture = _Mixture(entered, self._shares, self._owed, self._numbering, self._chain)
        mixture.shuffle = self._shuffle
        schemas: list[object] = [p.state.schema and p.schema for p in mixture.parts.values()]
        if schemas != self._schemas or not self._projection:
            self._projection = Projection(self._chosen, mixture.parts.values()).checked()
            self._schemas = schemas
        return attempt(_projected(mixture, self._projection) if self._chosen else mixture, call)

    def _progress(self) -> Progress:
        progress, sources = self._known_progress, list(map(progress_of, self._sources))
        if progress is None or progress.sources != sources:  # As in a forked child.
            progress = MixProgress(
                self._owed, sources, self._numbering, self._shares, self._shuffle
            )
        self._known_progress = progress
        return progress

    def _narrow(self, population: Population, choice: Subset, seed: int | None) -> "Mix":
        shares, each = self._shares, range(len(self._sources))
        last, episodes = choice.last, choice.episodes
        chosen: list[Any] = [None] * len(shares)
        if episodes is not None:
            found = (_own_ids(numbers, episodes) for numbers in cast(_Mixture, population).numbers)
            chosen = [own[own >= 0] for own in found]
            shares = shares * [len(own) > 0 for own in chosen]
        counts: list[Any] = [None] * len(shares)
        if last is not None and shares.any():
            counts = np.maximum(apportion(last, last * shares / shares.sum()), 1).tolist()
        seeds = [None if seed is None else derive_seed(seed, at) for at in each]
        views = [
            narrow(
                self._sources[at], choice._replace(last=counts[at], episodes=chosen[at]), seeds[at]
            )
            for at in each
        ]
        view = Mix(views, shares, self._numbering, self._chain, self._shuffle, self._chosen)
        view._progress().descend(self._progress(), seed, None)
        return view

    def _frozen(self) -> "Mix":
        sources, numbering = list(map(frozen, self._open_sources())), deepcopy(self._numbering)
        return Mix(sources, self._shares, numbering, self._chain, self._shuffle, self._chosen)

    def _whole(self) -> "Mix":
        sources = list(map(whole, self._sources))
        return Mix(sources, self._shares, self._numbering, self._chain, self._shuffle, self._chosen)

    def _for_connectors(self) -> "Mix":
        readers = list(map(self._reader_of, self._sources))
        return Mix(readers, self._shares, self._numbering, None, self._shuffle, self._chosen)

    def _open_sources(self) -> list[Source[Any]]:
        if self._closed:
            raise UsageError("this mix is closed; dr.mix gives an open one")
        return self._sources


class _Mixture(Union):
    """The union of the sources' stores. Each source makes its own share of a draw."""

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

    def fetch(self, mixture: _Mixture) -> list[Any]:
        return [hold for holds in self._each("fetch", mixture) for hold in holds]

    def read(self, mixture: _Mixture, postponed: list[Any] | None) -> None:
        self._each("read", mixture, postponed)

    def pin(self, mixture: _Mixture, reserves: bool) -> None:
        self._each("pin", mixture, reserves)

    def has_lost_steps(self, mixture: _Mixture) -> bool:
        return any(self._each("has_lost_steps", mixture))

    def connect(self, mixture: _Mixture) -> Any:
        """Each source runs its own connectors, and then the mix runs its own on all the rows."""
        pieces: list[Any] = []
        for at, drawn in zip(self._draws, self._each("connect", mixture), strict=True):
            translate = partial(_renumbered, mixture.numbers[at])
            pieces += [relabel(b, translate) for b in (drawn if type(drawn) is list else [drawn])]
        if type(drawn) is list:
            order = range(len(pieces)) if self._order is None else self._order
            return mixture.connect([pieces[row] for row in order])
        edges = np.cumsum([0, *(piece.size for piece in pieces)]).tolist()
        rows: list[Any] = list(map(slice, edges, edges[1:]))
        if self._order is not None:  # A connector may have changed the number of rows.
            order = self._order if len(self._order) == edges[-1] else mixture.shuffled(edges[-1])
            rows = np.split(order, edges[1:-1])
        is_uneven = len({piece.ids.shape[1:] for piece in pieces}) > 1  # As groups may be.
        return mixture.connect(merge(pieces, rows, is_uneven))

    def count(self, mixture: _Mixture) -> None:
        self._each("count", mixture)
        mixture.cursor.delivered += mixture.counts_uses
        for part in mixture.parts.values():  # A writer saves the mix, even if it gave no row.
            part.state.is_dirty |= part.store.is_writable and mixture.counts_uses

    def drop(self, mixture: _Mixture) -> None:
        self._each("drop", mixture)

    def _each(self, stage: str, mixture: _Mixture, *arguments: Any) -> list[Any]:
        draws = self._draws.items()
        return [getattr(draw, stage)(mixture.sources[at], *arguments) for at, draw in draws]


def _projected(population: Any, projection: Projection) -> Population:
    if isinstance(population, StorePopulation):
        return projection.of(population)
    twin = copy(population)
    twin.parts = projection.of_all(population.parts)
    if isinstance(twin, _Mixture):
        twin.sources = [_projected(source, projection) for source in twin.sources]
    return twin


def _renumbered(numbers: dict[int, int], ids: Array) -> Array:
    """Ids with other store numbers. Those of other stores, like padding, become -1."""
    table = np.full(MAX_STORES + 1, -1)
    table[list(numbers)] = list(numbers.values())
    new = table[np.maximum(ids >> SHIFT, -1)]
    return np.where(new < 0, -1, new << SHIFT | ids & LOCAL)


def _own_ids(numbers: dict[int, int], ids: Array) -> Array:
    """A mix's ids as the source with these `numbers` knows them, or -1 if they are another's."""
    return _renumbered({number: own for own, number in numbers.items()}, ids)


def _renew_turn() -> None:
    _turn[0] = threading.RLock()


# A mix holds all its sources' locks. One does so at a time, or two could wait for each other.
_turn = [threading.RLock()]
os.register_at_fork(after_in_child=_renew_turn)
