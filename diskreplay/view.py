"""Reading one store, whole or in part."""

import weakref
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from diskreplay import checks
from diskreplay.episodes import Episodes
from diskreplay.errors import NoSuchEpisode, UsageError
from diskreplay.handle import Handle
from diskreplay.native.rng import derive_seed
from diskreplay.sampling.sampler import Drawer
from diskreplay.sampling.scope import Subset
from diskreplay.schema.field import Field
from diskreplay.source import Readable
from diskreplay.store.population import Draws

Result = TypeVar("Result")


class StoreReadable(Readable):
    @abstractmethod
    def _open(self) -> tuple[Handle, Draws]:
        """The store as this process has it open, and our part of it."""

    @abstractmethod
    def _owner(self) -> Any:
        """The buffer, or a weak reference to it."""

    def _run(self, read: Callable[[Draws], Result]) -> Result:
        handle, draws = self._open()
        return handle.run(draws, read)

    def flush(self) -> None:
        """Commit all changes, all or nothing, and wait until they are safe from power loss."""
        handle = self._open()[0]
        if handle.writer:
            handle.writer.flush()

    def refresh(self) -> bool:
        """In a reader, catch up with the newest commit. True if there was a newer one."""
        return self._open()[0].refresh()

    @property
    def episodes(self) -> Episodes:
        """The episodes: `len`, iteration, and `[episode id]`."""
        return Episodes(self._run)

    @property
    def schema(self) -> dict[str, Field]:
        """The fields by name. Before the first step, the declared ones."""
        state = self._run(lambda draws: draws.store.state)
        return dict(state.schema.fields if state.schema else state.config.declared)

    def view(
        self, *, last: int | None = None, episodes: Any = None, seed: int | None = None
    ) -> "View":
        """The reading calls over a subset, with a generator and a pass of its own.

        Args:
            last: the newest this many steps, whichever they are at each call.
            episodes: the ids of some episodes.
            seed: seeds the view. By default its seed follows from this one's.
        """
        last = None if last is None else checks.whole("last", last)
        ids = None if episodes is None else np.unique(checks.id_array("episodes", episodes))
        seed = None if seed is None else checks.seed(seed)

        def make(draws: Draws) -> View:
            if ids is not None and (gone := draws.store.state.index.find_episodes(ids) < 0).any():
                raise NoSuchEpisode(f"there is no episode {ids[gone][0]}")
            is_narrower = last is not None or ids is not None
            subset = Subset(last, ids, draws.subset) if is_narrower else draws.subset
            drawer = draws.drawer.child(seed)
            draws.store.changed |= seed is None and draws.drawer is draws.store.state.drawer
            return View(self._owner(), subset, drawer, self._open()[0].copy_seed)

        return self._run(make)


class View(StoreReadable):
    """Some of a buffer's steps. A pickled or forked copy draws its own random sequence."""

    def __init__(
        self, owner: Any, subset: Subset | None, drawer: Drawer | None, copy_seed: int
    ) -> None:
        self._buffer = owner
        self._subset = subset
        self._drawer = drawer
        self._copy_seed = copy_seed
        self._draws: Draws | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A connector's reader is left unbound, as a copy of the buffer binds it anew."""
        owner = None if isinstance(self._buffer, weakref.ref) else self._buffer
        return {**self.__dict__, "_buffer": owner, "_draws": None}

    def _owner(self) -> Any:
        return self._buffer

    def _open(self) -> tuple[Handle, Draws]:
        for_connector = isinstance(self._buffer, weakref.ref)
        buffer = self._buffer() if for_connector else self._buffer
        if buffer is None:
            raise UsageError("this connector's buffer is gone; pass it to use() again")
        handle: Handle = buffer._open()[0]
        if self._draws is None or self._draws.store is not handle.store:
            if self._drawer and handle.copy_seed != self._copy_seed:
                seed = derive_seed(self._drawer.seed, handle.copy_seed)
                self._drawer = self._drawer.reseeded(seed)
                self._copy_seed = handle.copy_seed
            self._draws = Draws(handle.store, self._subset, self._drawer, for_connector)
        return handle, self._draws
