"""Reading one store, whole or in part."""

import weakref
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from diskreplay.backends.backend import MissingObject
from diskreplay.base.checks import Json
from diskreplay.errors import UsageError
from diskreplay.kernels.rng import derive_seed
from diskreplay.kernels.signals import give_way
from diskreplay.native.threads import is_ours
from diskreplay.reading.handle import Handle, Ticket
from diskreplay.reading.source import Result, Source, attempt
from diskreplay.sampling.population import Population
from diskreplay.sampling.progress import Progress, StoreProgress
from diskreplay.sampling.scope import Subset, narrowed
from diskreplay.sampling.state import DrawState
from diskreplay.store.lineage import Witnesses
from diskreplay.store.population import StorePopulation
from diskreplay.store.state import State
from diskreplay.store.store import Store


class StoreSource(Source["View"]):
    """A buffer or a view.

    Args:
        handle: a connector's reader holds it weakly, so that its buffer can be dropped.
        draw_state: None for the one that is stored.
        copy_seed: that of the copy whose random sequence `draw_state` has.
    """

    def __init__(
        self,
        handle: Handle | weakref.ref[Handle] | None,
        subsets: tuple[Subset, ...] = (),
        draw_state: DrawState | None = None,
        copy_seed: int = 0,
    ) -> None:
        self._handle, self._subsets = handle, subsets
        self._draw_state, self._copy_seed = draw_state, copy_seed
        self._population: StorePopulation | None = None

    def flush(self) -> None:
        """Commit all changes, and wait until they would survive a power loss.

        A commit happens whole or not at all. In a reader, this does nothing.
        """
        self._store().flush()

    def refresh(self) -> bool:
        """Catch a reader up with the store's newest commit.

        Returns: whether there was a newer commit. For a writer, or a reader of a checkpoint, it is
        False.
        """
        return self._store().refresh()

    @property
    def metadata(self) -> dict[str, Json]:
        """A copy of the store's own metadata, such as joint names and the frame rate."""
        return self._store().run(lambda state: deepcopy(dict(state.metadata)))

    def __getstate__(self) -> dict[str, Any]:
        """A connector's reader is left unbound, as a copy of the buffer binds it anew."""
        handle = self._handle if isinstance(self._handle, Handle) else None
        return vars(self) | {"_handle": handle, "_population": None, "_known_progress": None}

    def _run(self, call: Callable[[Population], Result]) -> Result:
        store = getattr(self._handle, "store", None) or self._store()
        if store.servers and not is_ours():  # A learner may draw without a pause.
            give_way()
        with store.reading() as state:
            population = self._population
            if population is None or population.state is not state:
                population = self._population_of(store, state)
            try:
                return attempt(population, call)
            except MissingObject:
                return store.run(lambda state: attempt(self._population_of(store, state), call))

    def _store(self) -> Store:
        handle = self._handle() if type(self._handle) is weakref.ref else self._handle
        if not isinstance(handle, Handle):
            raise UsageError("this connector's buffer is gone; pass it to use() again")
        return handle.store or handle.open_copy(lambda: View(weakref.ref(handle)))

    def _population_of(self, store: Store, state: State) -> StorePopulation:
        if self._population is None or self._population.state is not state:
            if self._draw_state and store.copy_seed != self._copy_seed:
                seed = derive_seed(self._draw_state.seed, store.copy_seed)
                self._draw_state, self._copy_seed = self._draw_state.reseeded(seed), store.copy_seed
            for_connector = type(self._handle) is weakref.ref
            own = self._subsets, self._draw_state, for_connector
            self._population = StorePopulation(store, state, *own)
        return self._population

    def _frozen(self) -> "View":
        ticket = Ticket.of(store := self._store())
        request = replace(ticket.request, frozen=store.freeze())
        return View(Handle(ticket._replace(request=request)), self._subsets, DrawState(0))

    def _whole(self) -> "View":
        return View(self._handle, (), DrawState(0), self._copy_seed)

    def _narrow(self, population: Population, choice: Subset, seed: int | None) -> "View":
        store = self._store()
        # The stored state counts the views that take their seeds from it.
        is_stored = self._draw_state is None and seed is None and type(self._handle) is Handle
        with store.changing() if is_stored else store.reading() as state:
            if choice.episodes is not None:
                choice = choice._replace(witnesses=Witnesses.of(state, choice.episodes))
            draw_state = population.draws.child(seed)
        subsets = narrowed(self._subsets, choice)
        view = View(self._handle, subsets, draw_state, store.copy_seed)
        progress = view._known_progress = self._new_progress(state, draw_state, subsets)  # noqa: SLF001
        progress.descend(self._progress(), seed, population.draws)
        return view

    def _progress(self) -> Progress:
        with self._store().reading() as state:
            population, progress = self._population_of(self._store(), state), self._known_progress
            if progress is None or progress.cursor is not population.draws:
                progress = self._new_progress(state, population.draws, self._subsets)
            progress.sampler, self._known_progress = type(population.sampler).__name__, progress
            return progress

    def _new_progress(
        self, state: State, draws: DrawState, subsets: tuple[Subset, ...]
    ) -> StoreProgress:
        progress = StoreProgress(draws, state.draws, state.uid, subsets)
        population = self._population
        assert population is not None
        if population.store.is_writable and not population.for_connector:
            progress.writer = state.views
        return progress


class View(StoreSource):
    """A subset of a buffer's steps, which can be read and sampled. Get one from `Buffer.view`.

    A pickled or forked copy samples with a random sequence of its own.
    """


def store_of(source: StoreSource) -> Store:
    """The store behind a buffer or a view, for the library's other packages."""
    return source._store()  # noqa: SLF001
