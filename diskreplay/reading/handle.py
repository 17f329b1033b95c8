"""A buffer's hold on its store. In a pickle or a forked child it becomes a *copy*: a reader at the
last commit, with a random sequence of its own."""

import os
import secrets
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import NamedTuple, Protocol

from diskreplay.base import forks
from diskreplay.errors import UsageError
from diskreplay.kernels.rng import derive_seed
from diskreplay.kernels.signals import Shield
from diskreplay.native.threads import is_ours
from diskreplay.store.config import Config, Request
from diskreplay.store.connectors import Link
from diskreplay.store.recovery import open_store
from diskreplay.store.store import Store


class Forkable(Protocol):
    copies: int  # Counts pickles and forks, so that each copy gets another seed.

    def become_copy(self) -> None:
        """Called in a forked child."""


_loads: Counter[int] = Counter()
_forkables: weakref.WeakSet[Forkable] = weakref.WeakSet()
_inherited: list[Store] = []


class Ticket(NamedTuple):
    """All that is needed to open a copy. `request.seed` sets it apart from the others."""

    request: Request
    links: list[Link]

    @classmethod
    def of(cls, store: Store) -> "Ticket":
        config, seed = Config(sampler=store.request.config.sampler), store.seed_for_copies()
        checkpoint = None if store.is_writable else store.request.checkpoint
        request = replace(store.request, mode="r", config=config, checkpoint=checkpoint, seed=seed)
        return cls(request, list(store.chain.on_sample))

    def varied(self, label: int) -> "Ticket":
        seed = derive_seed(self.request.seed or 0, label) or 1
        return self._replace(request=replace(self.request, seed=seed))


class Origin(NamedTuple):
    """Where a pickle was made, so that its loads can be told apart."""

    pid: int
    token: int
    is_for_one_process: bool

    @classmethod
    def here(cls) -> "Origin":
        return cls(os.getpid(), secrets.randbits(64), get_spawning_popen() is not None)

    def label(self) -> int:
        """Repeatable, unless any number of other processes might load the same bytes."""
        if self.pid != os.getpid() and not self.is_for_one_process:
            return secrets.randbits(64)
        _loads[self.token] += 1
        return _loads[self.token]


class Handle:
    """Holds a store or, in a copy that has not been used yet, the ticket to open it.

    A buffer and its views share one. When the last of them is dropped, the store is closed.
    """

    def __init__(self, source: Store | Ticket) -> None:
        self.store: Store | None = None
        self.ticket = source if isinstance(source, Ticket) else None
        self.copies = 0
        self._opening = threading.Lock()
        follow_forks(self)
        if isinstance(source, Store):
            self._attach(source)

    def open_copy(self, make_reader: Callable[[], object]) -> Store:
        """`make_reader` gives what a connector reads through."""
        with Shield(), self._opening:
            if self.store is None:
                request, links = self._require_ticket()
                self._attach(store := open_store(request, request.seed or 1))
                with store.reading() as state:
                    for link in links:
                        store.chain.attach(link, state.connectors, make_reader())
            assert self.store is not None
            return self.store

    def close(self) -> None:
        with Shield():
            self.ticket = None
            if self.store:
                self._finalizer.detach()
                self.store.close()

    def become_copy(self) -> None:
        self._opening = threading.Lock()
        is_open = not self.store.access.is_closed if self.store else self.ticket is not None
        self.ticket = self._next_ticket() if is_open else None
        if self.store:
            self._finalizer.detach()
            leave_to_parent(self.store)
            self.store = None

    def __reduce__(self) -> tuple[object, ...]:
        with Shield():
            if self.store:
                self.store.counters()  # Refuses one that is closed.
                self.store.flush()
            self.copies += 1
            return _load_copy, (self._next_ticket(), Origin.here())

    def _attach(self, store: Store) -> None:
        with forks.barred:  # A child that missed the finalizer would close the store at its exit.
            self._finalizer = weakref.finalize(self, _close_dropped, store)
            self.store = store

    def _require_ticket(self) -> Ticket:
        if self.ticket is None:
            raise UsageError("this buffer is closed; dr.open gives an open one")
        return self.ticket

    def _next_ticket(self) -> Ticket:
        return (Ticket.of(self.store) if self.store else self._require_ticket()).varied(self.copies)


def follow_forks(forkable: Forkable) -> None:
    with forks.barred:
        _forkables.add(forkable)


def leave_to_parent(store: Store) -> None:
    """In a forked child, the parent's threads, locks and maps must never be touched again."""
    store.backend.abandon()
    _inherited.append(store)


def _load_copy(ticket: Ticket, origin: Origin) -> Handle:
    return Handle(ticket.varied(origin.label()))


def _close_dropped(store: Store) -> None:
    """The collector may run this on one of our own threads, which closing would wait for."""
    if is_ours():
        threading.Thread(target=store.close).start()
    else:
        store.close()


def _before_fork() -> None:
    with forks.barred:
        for forkable in list(_forkables):
            forkable.copies += 1


def _after_fork_in_child() -> None:
    for forkable in list(_forkables):
        forkable.become_copy()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
