"""`mix`, which draws each batch from several sources in fixed shares."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, cast

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.errors import UsageError
from diskreplay.kernels.rng import derive_seed
from diskreplay.kernels.signals import Shield
from diskreplay.multi.blend import Blend, own_ids, projected
from diskreplay.multi.numbering import Numbering, apportion
from diskreplay.multi.progress import MixProgress, Owed
from diskreplay.multi.projection import Projection, checked_field_names
from diskreplay.multi.store_set import StoreSet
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
from diskreplay.sampling.keeper import keep
from diskreplay.sampling.population import Population
from diskreplay.sampling.progress import Progress
from diskreplay.sampling.reading import Fields
from diskreplay.sampling.scope import Subset
from diskreplay.store.connectors import Chain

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
    tables = run(mix, lambda population: cast(Blend, population).numbers)
    for at, (source, numbers) in enumerate(zip(mix._sources, tables, strict=True)):  # noqa: SLF001
        own, rows = Batch(), np.flatnonzero((ids := own_ids(numbers, steps.ids)) >= 0)
        own.ids, own.episode_ids = ids[rows], own_ids(numbers, steps.episode_ids[rows])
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
        blend = Blend(entered, self._shares, self._owed, self._numbering, self._chain)
        blend.shuffle = self._shuffle
        schemas: list[object] = [p.state.schema and p.schema for p in blend.parts.values()]
        if schemas != self._schemas or not self._projection:
            self._projection = Projection(self._chosen, blend.parts.values()).checked()
            self._schemas = schemas
        return attempt(projected(blend, self._projection) if self._chosen else blend, call)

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
            found = (own_ids(numbers, episodes) for numbers in cast(Blend, population).numbers)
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
        view._schemas, view._projection = self._schemas, self._projection  # It has the same stores.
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


def _renew_turn() -> None:
    _turn[0] = threading.RLock()


# A mix holds all its sources' locks. One does so at a time, or two could wait for each other.
_turn = [threading.RLock()]
os.register_at_fork(after_in_child=_renew_turn)
