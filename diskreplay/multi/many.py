"""`open_many`, and the set of stores that it returns."""

import os
import secrets
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from diskreplay import checks
from diskreplay.backends.backend import MissingObject
from diskreplay.errors import UsageError
from diskreplay.multi import discovery
from diskreplay.multi.joined import Joined, checked_episodes
from diskreplay.multi.members import Fleet
from diskreplay.multi.numbering import LOCAL, SHIFT, Parts, apportion, require_same_fields
from diskreplay.multi.picking import SetDrawer
from diskreplay.multi.pooled import PooledDraws
from diskreplay.native.rng import derive_seed
from diskreplay.options import Sampler, Uniform
from diskreplay.sampling.scope import Subset
from diskreplay.store.config import Config
from diskreplay.store.connectors import Chain
from diskreplay.store.population import Draws
from diskreplay.urls import absolute_url

__all__ = ["Many", "open_many"]

Result = TypeVar("Result")


def open_many(
    urls_or_glob: Any,
    mode: str = "r",
    *,
    sampler: Sampler | None = None,
    seed: int | None = None,
    refresh_every: float | None = 1.0,
    allow_empty: bool = False,
    cache: int | str = "512MB",
    cache_dir: str | os.PathLike[str] | None = None,
    checkpoint: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **refused: Any,
) -> "Many":
    """Read many stores as one, following them as they grow and as new ones appear.

    Args:
        urls_or_glob: a store, a folder whose children are stores, a glob, or a list of these.
        sampler: draws over all the steps. By default, the one that the stores agree on.
        refresh_every: a call first catches up if this many seconds have passed since the last
            time. None: only `refresh` does.
        allow_empty: accept an address that names no store yet.
        cache: a bound on the step data held in RAM, for all the stores together.
        checkpoint: read each store at its checkpoint of this name.
    """
    for name in [*refused, *([f"mode={mode!r}"] if mode != "r" else [])]:
        raise UsageError(f"open_many does not take {name}: it only reads, and dr.open writes")
    Config.checked(None, None, sampler, None, None)
    drawer = SetDrawer(secrets.randbits(64) if seed is None else checks.seed(seed))
    options = {
        "cache_dir": None if cache_dir is None else absolute_url(cache_dir),
        "checkpoint": checkpoint,
        "storage_options": dict(storage_options or {}),
    }
    fleet = Fleet(
        discovery.addresses(urls_or_glob),
        options,
        sampler,
        checks.byte_size("cache", cache),
        None if refresh_every is None else checks.number("refresh_every", refresh_every),
    )
    fleet.refresh(must_find=not allow_empty)
    many = Many(fleet, None, drawer, Chain())
    many._is_view = False
    return many


class Many(Joined):
    """Several stores as one, or a view of them. Get one from `open_many`.

    It is safe to share between threads. A pickled or forked copy knows the steps by the same ids,
    and draws its own random sequence.
    """

    def __init__(
        self, fleet: Fleet, subset: Subset | None, drawer: SetDrawer, chain: Chain | None
    ) -> None:
        self._fleet, self._subset, self._drawer, self._chain = fleet, subset, drawer, chain
        self._copy_seed = fleet.copy_seed
        self._draws: PooledDraws | None = None
        self._version, self._is_view = -1, True

    @property
    def urls(self) -> list[str]:
        """The stores' absolute paths or URLs, in the order of their ids."""
        return self._run(lambda draws: [part.store.backend.url for part in draws.parts.values()])

    @property
    def sampler(self) -> Sampler:
        return self._fleet.sampler or Uniform()

    def view(
        self, *, last: int | None = None, episodes: Any = None, seed: int | None = None
    ) -> Self:
        """The same calls over a subset, with a generator and a pass of its own.

        Args:
            last: this many steps, the newest of each store, in proportion to the stores' sizes.
            episodes: the ids of some episodes.
            seed: seeds the view. By default its seed follows from this one's.
        """
        last = None if last is None else checks.whole("last", last)
        seed = None if seed is None else checks.seed(seed)

        def make(draws: PooledDraws) -> Any:
            ids = None if episodes is None else checked_episodes(draws, episodes)
            is_narrower = last is not None or ids is not None
            subset = Subset(last, ids, self._subset) if is_narrower else self._subset
            return type(self)(self._fleet, subset, self._drawer.child(seed), self._chain)

        return self._run(make)

    def flush(self) -> None:
        """Does nothing, as in any reader."""
        self._fleet.require_open()

    def refresh(self) -> bool:
        """Catch up with each store's newest commit, and with new stores. True if there were any."""
        with self._fleet.lock:
            self._fleet.require_open()
            changed = self._fleet.refresh()
            self._current()
            return changed

    def close(self) -> None:
        """Release the stores. A view leaves them open. Safe to repeat."""
        with self._fleet.lock:
            if not self._is_view:
                self._fleet.close()
                self._draws = None

    def __repr__(self) -> str:
        if self._fleet.closed:
            return "<diskreplay set of stores, closed>"
        return f"<diskreplay set of {len(self.urls)} stores, {len(self)} steps>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_draws": None}

    def _for_connectors(self) -> Self:
        drawer = SetDrawer(self._drawer.for_connectors().child().seed)
        return type(self)(self._fleet, None, drawer, None)

    def _run(self, read: Callable[[Any], Result]) -> Result:
        with self._fleet.lock, self._fleet.reading():
            while True:
                draws = self._current()
                mark = self._drawer.mark()
                try:
                    return read(draws)
                except BaseException as error:
                    self._drawer.rewind(mark)
                    if not (isinstance(error, MissingObject) and self._fleet.recover(error)):
                        raise

    def _current(self) -> PooledDraws:
        fleet = self._fleet
        if self._copy_seed != fleet.copy_seed:
            state = self._drawer.seed, int(self._drawer.generator[0]), fleet.copy_seed
            calls, self._drawer = self._drawer.calls, SetDrawer(derive_seed(*state))
            self._drawer.calls, self._copy_seed = calls, fleet.copy_seed
        if self._draws is None or self._version != fleet.version:
            require_same_fields(fleet.stores.values())
            drawing = self._chain, self._drawer, self.sampler, self._subset
            self._draws, self._version = PooledDraws(self._parts(), *drawing), fleet.version
        return self._draws

    def _parts(self) -> Parts:
        """A store's part is kept while it can be, for what it remembers of its steps."""
        earlier = self._draws.parts if self._draws and self._subset is None else {}
        parts = {}
        for number, store in self._fleet.stores.items():
            is_kept = number in earlier and earlier[number].store is store
            for_connector = self._chain is None
            parts[number] = earlier[number] if is_kept else Draws(store, None, None, for_connector)
        return _narrowed(parts, self._subset)


def _narrowed(parts: Parts, subset: Subset | None) -> Parts:
    if subset is None:
        return parts

    def within(part: Draws, last: int | None, episodes: Any) -> Draws:
        return Draws(part.store, Subset(last, episodes, part.subset), None, part.for_connector)

    parts = _narrowed(parts, subset.parent)
    if (ids := subset.episodes) is not None:
        parts = {n: within(part, None, ids[ids >> SHIFT == n] & LOCAL) for n, part in parts.items()}
    sizes = np.array([part.size for part in parts.values()], np.int64)
    if subset.last is None or subset.last >= sizes.sum():
        return parts
    quotas = apportion(subset.last, sizes * (subset.last / sizes.sum())).tolist()
    return {
        number: within(part, quota, None) if quota else within(part, None, sizes[:0])
        for (number, part), quota in zip(parts.items(), quotas, strict=True)
    }
