"""`open_many`, and the set of stores that it returns."""

import os
import secrets
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from diskreplay.backends.backend import MissingObject
from diskreplay.base import checks
from diskreplay.base.urls import absolute_url
from diskreplay.errors import UsageError
from diskreplay.kernels.rng import derive_seed
from diskreplay.multi import discovery
from diskreplay.multi.members import Members
from diskreplay.multi.numbering import apportion, split
from diskreplay.multi.progress import SetProgress
from diskreplay.multi.projection import Projection, checked_field_names
from diskreplay.multi.store_set import StoreSet
from diskreplay.multi.union import Parts, Union
from diskreplay.options import SamplerOption, Uniform, checked_sampler
from diskreplay.reading.source import Result, attempt
from diskreplay.sampling.population import Population
from diskreplay.sampling.progress import Progress
from diskreplay.sampling.reading import Fields
from diskreplay.sampling.scope import Subset, narrowed
from diskreplay.sampling.state import DrawState
from diskreplay.store.connectors import Chain
from diskreplay.store.lineage import Witnesses
from diskreplay.store.population import StorePopulation

__all__ = ["Many", "open_many"]


def open_many(
    urls_or_glob: discovery.Addresses,
    mode: str = "r",
    *,
    sampler: SamplerOption | None = None,
    seed: int | None = None,
    refresh_every: float | None = 1.0,
    allow_empty: bool = False,
    cache: int | str = "512MB",
    cache_dir: str | os.PathLike[str] | None = None,
    checkpoint: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    fields: Fields = None,
    **refused: Any,
) -> "Many":
    """Open many stores for reading as one set, which follows them as they grow and as more appear.

    Args:
        urls_or_glob: a store, a folder whose children are stores, a glob, or a list of these.
        mode: only "r" is accepted.
        sampler: samples from all the steps together. The default is the one that the stores agree
            on.
        refresh_every: a call first catches up with the stores if this many seconds have passed
            since the last time. With None, only `refresh` does.
        allow_empty: accept an address that names no store yet.
        cache: the most step data to hold in RAM, for all the stores together.
        checkpoint: read each store at its checkpoint of this name.
        fields: read only these fields, so that only they must agree. Floats take the widest type.
        seed, cache_dir, storage_options: as for `open`.

    Returns: the set, as a `Many`.

    Raises: `SchemaError` if the stores' fields differ; `UsageError` if an address names no store,
    if the stores' samplers differ and none is given, or for any other keyword.
    """
    if refused or mode != "r":
        name = next(iter(refused), f"mode={mode!r}")
        raise UsageError(f"open_many does not take {name}: it only reads, and dr.open writes")
    draw_state = DrawState(secrets.randbits(64) if seed is None else checks.seed(seed))
    options = {
        "cache_dir": None if cache_dir is None else absolute_url(cache_dir),
        "checkpoint": checkpoint,
        "storage_options": checks.mapping("storage_options", storage_options),
    }
    members = Members(
        discovery.addresses(urls_or_glob),
        options,
        checked_sampler(sampler),
        checks.byte_size("cache", cache),
        None if refresh_every is None else checks.number("refresh_every", refresh_every),
        checked_field_names(fields),
    )
    members.refresh(must_find=not allow_empty)
    return Many(members, (), draw_state, Chain(), is_view=False)


class Many(StoreSet["Many"]):
    """A set of stores that is read as one, or a view of such a set. Get one from `open_many`.

    It supports `len` and `with`, and is safe to share between threads. A pickled or forked copy
    knows the steps by the same ids, and samples with a random sequence of its own.
    """

    def __init__(
        self,
        members: Members,
        subsets: tuple[Subset, ...],
        draw_state: DrawState,
        chain: Chain | None,
        is_view: bool = True,
    ) -> None:
        self._members, self._subsets, self._is_view = members, subsets, is_view
        self._draw_state, self._chain, self._copy_seed = draw_state, chain, members.copy_seed
        self._population: Union | None = None
        self._version = -1

    @property
    def urls(self) -> list[str]:
        """The stores' absolute paths or URLs, in the order of their ids."""
        return self._run_on_union(lambda union: [p.store.backend.url for p in union.parts.values()])

    @property
    def sampler(self) -> SamplerOption:
        """The sampler that chooses among the steps of all the stores."""
        return self._members.sampler or Uniform()

    def flush(self) -> None:
        """Do nothing, as a set only reads. It is here so that a set can stand in for a buffer."""
        with self._members.locked():
            pass

    def refresh(self) -> bool:
        """Catch up with each store's newest commit, and look for stores that have come or gone.

        Returns: whether anything changed.

        Raises: `SchemaError` if a new store's fields differ from the others'.
        """
        with self._members.locked():
            changed = self._members.refresh()
            self._union()
            return changed

    def close(self) -> None:
        """Release the stores. Closing a view, or closing again, does nothing."""
        with self._members.locked(may_be_closed=True):
            if not self._is_view:
                self._members.close()
                self._population = None

    def __repr__(self) -> str:
        if self._members.closed:
            return "<diskreplay set of stores, closed>"
        return f"<diskreplay set of {len(self.urls)} stores, {len(self)} steps>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_population": None, "_known_progress": None}

    def _run(self, call: Callable[[Population], Result]) -> Result:
        with self._members.reading():
            while True:
                try:
                    return attempt(self._union(), call)
                except MissingObject as error:
                    if not self._members.recover(error):
                        raise

    def _narrow(self, population: Population, choice: Subset, seed: int | None) -> "Many":
        if choice.episodes is not None:
            parts, pieces = self._members.parts, split(choice.episodes)
            # By URL, as loading a state may give the stores other numbers.
            witnesses = {_url(parts[n]): Witnesses.of(parts[n].state, own) for n, _, own in pieces}
            choice = choice._replace(witnesses=witnesses)
        subsets = narrowed(self._subsets, choice)
        view = Many(self._members, subsets, self._draw_state.child(seed), self._chain)
        view._progress().descend(self._progress(), seed, self._draw_state)
        return view

    def _progress(self) -> Progress:
        progress = self._known_progress
        if progress is None or progress.cursor is not self._draw_state:
            progress = SetProgress(self._draw_state, self._members, self._subsets)
        progress.sampler, self._known_progress = type(self.sampler).__name__, progress
        return progress

    def _frozen(self) -> "Many":
        return Many(self._members.frozen(), self._subsets, DrawState(0), self._chain)

    def _whole(self) -> "Many":
        return Many(self._members, (), DrawState(0), self._chain)

    def _for_connectors(self) -> "Many":
        counter = self._draw_state.for_connectors()
        reader = Many(self._members, (), DrawState(counter.child().seed), None)
        reader._progress().count_in(counter)
        return reader

    def _union(self) -> Union:
        members, draws = self._members, self._draw_state
        if self._copy_seed != members.copy_seed:
            seed = derive_seed(draws.seed, int(draws.generator[0]), members.copy_seed)
            self._draw_state, self._copy_seed = draws.reseeded(seed), members.copy_seed
        if self._population is None or self._version != members.version:
            projection = Projection(members.fields, members.parts.values())
            parts = {n: p if self._chain else p.for_connectors() for n, p in members.parts.items()}
            drawing = self._chain, self._draw_state, self.sampler
            parts = projection.of_all(reduce(_within, self._subsets, parts))
            self._population = Union(parts, *drawing)
            self._population.names_episodes = any(each.names_episodes for each in self._subsets)
            self._version = members.version
        return self._population


def _url(part: StorePopulation) -> str:
    return part.store.backend.url


def _within(parts: Parts, subset: Subset) -> Parts:
    if subset.where or subset.steps:
        meeting = Subset(where=subset.where, steps=subset.steps)
        parts = {n: part.narrowed(meeting) for n, part in parts.items()}
    if subset.episodes is not None:
        known, none = subset.witnesses, subset.episodes[:0]
        chosen = {n: known.get(_url(part)) for n, part in parts.items()}
        parts = {
            n: part.narrowed(Subset(None, chosen[n].same_in(part.state) if chosen[n] else none))
            for n, part in parts.items()
        }
    sizes = np.array([part.size for part in parts.values()], np.int64)
    if subset.last is None or subset.last >= sizes.sum():
        return parts
    counts = apportion(subset.last, sizes * (subset.last / sizes.sum())).tolist()
    return {
        number: part.narrowed(Subset(count) if count else Subset(episodes=sizes[:0]))
        for (number, part), count in zip(parts.items(), counts, strict=True)
    }
