"""`mix`, which draws each batch from several sources in fixed shares."""

import os
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from diskreplay import checks
from diskreplay.batch import Array, Batch, Episode
from diskreplay.errors import NotEnoughData, UsageError
from diskreplay.multi.batches import merge, relabel
from diskreplay.multi.joined import Joined, JoinedDraws, checked_episodes
from diskreplay.multi.numbering import (
    LOCAL,
    MAX_STORES,
    SHIFT,
    Numbering,
    apportion,
    require_same_fields,
)
from diskreplay.native.rng import derive_seed
from diskreplay.source import Delivery, Readable, Source
from diskreplay.store.connectors import Chain
from diskreplay.store.population import Draws, connected
from diskreplay.view import StoreReadable

__all__ = ["Mix", "mix"]

Result = TypeVar("Result")

_Relabel = Callable[[Array], Array]

_MAX_SOURCES = 64


def mix(sources: Iterable[Readable], shares: Iterable[float] | None = None) -> "Mix":
    """Draw each batch from several sources in fixed shares, however large each one is.

    Args:
        sources: buffers, views, or sets from `open_many`. Each draws with its own sampler and
            runs its own connectors, and its rows follow those of the source before it.
        shares: one for each source, in any unit. By default they are equal.
    """
    is_list = isinstance(sources, Iterable) and not isinstance(sources, str)
    listed = list(sources) if is_list else []
    if not 0 < len(listed) <= _MAX_SOURCES:
        raise UsageError(f"mix takes a list of 1 to {_MAX_SOURCES} sources, not {sources!r:.80}")
    for source in listed:
        if not isinstance(source, StoreReadable | Joined):
            raise UsageError(f"mix takes what dr.open or dr.open_many gives, not {source!r:.80}")
    given = [1] * len(listed) if shares is None else shares
    values = checks.numbers("shares", given, "fiu", "numbers").astype(np.float64)
    if values.shape != (len(listed),):
        raise UsageError(f"mix needs one share for each of {len(listed)} sources, not {shares!r}")
    if not (values.min() >= 0 and 0 < values.sum() < np.inf):
        raise UsageError(f"shares must be finite, not negative and not all 0, not {shares!r}")
    result = Mix(listed, values, Numbering(), Chain())
    result._run(lambda draws: None)
    return result


class Mix(Joined):
    """Several sources drawn in fixed shares, or a view of them. Get one from `mix`."""

    def __init__(
        self, sources: list[Any], shares: Array, numbering: Numbering, chain: Chain | None
    ) -> None:
        self._sources, self._numbering, self._chain = sources, numbering, chain
        self._shares = shares / (shares.sum() or 1)
        # The fraction of a row that each source is owed, so that shares are exact in the long run.
        self._owed = np.zeros(len(sources))
        self._schemas: list[Any] = []
        self._closed = False

    def view(
        self, *, last: int | None = None, episodes: Any = None, seed: int | None = None
    ) -> Self:
        """A mix of a view of each source.

        Args:
            last: each source's newest steps, up to its share of this many.
            episodes: the ids of some episodes. A source with none of them loses its share.
            seed: seeds the view. By default its seeds follow from the sources'.
        """
        last = None if last is None else checks.whole("last", last)
        seed = None if seed is None else checks.seed(seed)

        def make(draws: _MixedDraws) -> Any:
            shares = self._shares
            chosen: list[Any] = [None] * len(shares)
            if episodes is not None:
                ids = checked_episodes(draws, episodes)
                chosen = [draws.own_ids(at, ids) for at in range(len(shares))]
                shares = shares * [len(own) > 0 for own in chosen]
            quotas: list[Any] = [None] * len(shares)
            if last is not None and shares.any():
                quotas = np.maximum(apportion(last, last * shares / shares.sum()), 1).tolist()
            views = [
                source.view(
                    last=quotas[at],
                    episodes=chosen[at],
                    seed=None if seed is None else derive_seed(seed, at),
                )
                for at, source in enumerate(self._sources)
            ]
            return type(self)(views, shares, self._numbering, self._chain)

        return self._run(make)

    def flush(self) -> None:
        """Commit the sources that are writers."""
        for source in self._open_sources():
            source.flush()

    def refresh(self) -> bool:
        """Catch each source up with its newest commit. True if any had a newer one."""
        return sum(source.refresh() for source in self._open_sources()) > 0

    def close(self) -> None:
        """Stop using the sources, which stay open."""
        self._closed = True

    def __repr__(self) -> str:
        return f"<diskreplay mix of {self._sources}, in shares {self._shares.round(4).tolist()}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_schemas": []}

    def _for_connectors(self) -> Self:
        sources = [
            s._for_connectors() if isinstance(s, Joined) else s.view() for s in self._sources
        ]
        return type(self)(sources, self._shares, self._numbering, None)

    def _open_sources(self) -> list[Any]:
        if self._closed:
            raise UsageError("this mix is closed; dr.mix gives an open one")
        return self._sources

    def _run(self, read: Callable[[Any], Result]) -> Result:
        """Runs inside a call on every source, so each one rewinds if any of them fails."""
        sources = self._open_sources()

        def enter(entered: list[Any], draws: Any) -> Result:
            entered = [*entered, draws]
            if len(entered) < len(sources):
                return sources[len(entered)]._run(partial(enter, entered))
            mixed = _MixedDraws(self, entered)
            schemas = [part.store.state.schema for part in mixed.parts.values()]
            if schemas != self._schemas:
                require_same_fields(part.store for part in mixed.parts.values())
                self._schemas = schemas
            return read(mixed)

        with _turn[0]:
            return sources[0]._run(partial(enter, []))


class _MixedDraws(JoinedDraws):
    def __init__(self, owner: Mix, sources: list[Any]) -> None:
        self._owner = owner
        self._sources = [
            each.as_connectors_reader() if isinstance(each, Draws) and not owner._chain else each
            for each in sources
        ]
        # For each source, the number that each of its stores has in the mix.
        self._numbers: list[dict[int, int]] = [{} for _ in sources]
        parts = {}
        for at, source in enumerate(self._sources):
            for own, part in ({0: source} if isinstance(source, Draws) else source.parts).items():
                number = owner._numbering.assign((at, own), own * len(sources) + at)
                self._numbers[at][own], parts[number] = number, part
        super().__init__(dict(sorted(parts.items())), owner._chain)

    def sample(self, n: Any, *options: Any) -> Delivery:
        return self._shared(n, lambda source, count: source.sample(count, *options), _stacked)

    def sample_sequences(self, n: Any, *options: Any) -> Delivery:
        return self._shared(
            n, lambda source, count: source.sample_sequences(count, *options), _stacked
        )

    def sample_groups(self, n: Any, *options: Any) -> Delivery:
        join = partial(_stacked, uneven=True)
        return self._shared(n, lambda source, count: source.sample_groups(count, *options), join)

    def sample_episodes(self, n: Any) -> Delivery:
        return self._shared(n, lambda source, count: source.sample_episodes(count), _listed)

    def _shared(
        self, n: Any, draw: Callable[[Source, int], Delivery], join: Callable[[list[Any]], Any]
    ) -> Delivery:
        """No source's draw is delivered until every source has given its share."""
        n, shares = checks.whole("n", n), self._owner._shares
        if not shares.any():
            raise NotEnoughData("no source with a share has any of this view's episodes")
        due, counts = self._owner._owed + n * shares, np.zeros(len(shares), np.int64)
        counts[shares > 0] = apportion(n, due[shares > 0])
        drawn = {}
        for at in np.flatnonzero(counts).tolist():
            try:
                drawn[at] = draw(self._sources[at], int(counts[at]))
            except NotEnoughData as error:
                reason = f"source {at} of the mix cannot give its share: {error}"
                raise NotEnoughData(reason) from None

        def deliver() -> Any:
            pieces = [(drawn[at](), partial(_renumbered, self._numbers[at])) for at in drawn]
            result = connected(self._connectors, join(pieces))
            self._owner._owed = due - counts
            return result

        return deliver

    def own_ids(self, at: int, ids: Array) -> Array:
        """Those of the mix's ids that are one source's, as it knows them."""
        own = _renumbered({number: own for own, number in self._numbers[at].items()}, ids)
        return own[own >= 0]


def _stacked(pieces: list[tuple[Batch, _Relabel]], uneven: bool = False) -> Batch:
    batches = [relabel(*piece) for piece in pieces]
    edges = np.cumsum([0, *(batch.size for batch in batches)]).tolist()
    return merge(batches, list(map(slice, edges, edges[1:])), uneven)


def _listed(pieces: list[tuple[list[Episode], _Relabel]]) -> list[Episode]:
    return [relabel(episode, ids) for episodes, ids in pieces for episode in episodes]


def _renumbered(numbers: dict[int, int], ids: Array) -> Array:
    """Ids with other store numbers. Those of other stores, like padding, become -1."""
    table = np.full(MAX_STORES + 1, -1)
    table[list(numbers)] = list(numbers.values())
    new = table[np.maximum(ids >> SHIFT, -1)]
    return np.where(new < 0, -1, new << SHIFT | ids & LOCAL)


def _renew_turn() -> None:
    _turn[0] = threading.RLock()


# A mix holds all its sources' locks. One does so at a time, or two could wait for each other.
_turn = [threading.RLock()]
os.register_at_fork(after_in_child=_renew_turn)
