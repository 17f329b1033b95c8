"""What a buffer becomes in a pickle or a forked child: a reader, with a sequence of its own."""

import os
import secrets
import threading
import weakref
from collections import Counter
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, Self

from diskreplay.errors import UsageError
from diskreplay.handle import Handle
from diskreplay.native.rng import derive_seed
from diskreplay.store.config import Config
from diskreplay.store.connectors import Link
from diskreplay.store.population import Draws
from diskreplay.store.recovery import Request
from diskreplay.view import StoreReadable, View

_loads: Counter[int] = Counter()
_owners: weakref.WeakSet[Any] = weakref.WeakSet()
_abandoned: list[Handle] = []


class Ticket(NamedTuple):
    """All that is needed to open a copy. `request.seed` sets it apart from the others."""

    request: Request
    links: list[Link]

    @classmethod
    def of(cls, handle: Handle) -> "Ticket":
        """Takes no lock, as a forked child may find it held by a thread that it does not have."""
        request, state = handle.request, handle.store.state
        is_reader = request.mode == "r"
        config = Config(sampler=request.config.sampler)
        checkpoint = request.checkpoint if is_reader else None
        seed = derive_seed(state.drawer.seed, int(state.drawer.generator[0]))
        request = replace(request, mode="r", config=config, checkpoint=checkpoint, seed=seed)
        return cls(request, list(handle.store.chain.on_sample))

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


class Copyable(StoreReadable):
    """Holds an open store or, in a copy that has not been used yet, the ticket to open it."""

    def __init__(self, _ticket: Ticket | None = None) -> None:
        self._handle: Handle | None = None
        self._ticket = _ticket
        self._opening = threading.Lock()
        self._copies = 0
        follow_forks(self)

    def close(self) -> None:
        """Commit, leave the store readable by plain zarr, and release it. Safe to repeat."""
        if self._handle:
            self._finalizer.detach()
            self._handle.close()
        self._ticket = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._handle:
            self._run(lambda draws: None)
            self.flush()
        self._copies += 1
        return _load_copy, (type(self), self._next_ticket(), Origin.here())

    def _open(self) -> tuple[Handle, Draws]:
        handle = self._handle or self._open_copy()
        return handle, handle.draws

    def _owner(self) -> Self:
        return self

    def _attach(self, handle: Handle) -> None:
        self._finalizer = weakref.finalize(self, handle.close_unreferenced)
        self._handle = handle

    def _open_copy(self) -> Handle:
        with self._opening:
            if self._handle is None:
                request, links = self._require_ticket()
                self._attach(handle := Handle(request, request.seed or 1))
                for link in links:
                    handle.store.chain.attach(
                        link, handle.store.state.connectors, self._connector_reader()
                    )
        assert self._handle is not None
        return self._handle

    def _require_ticket(self) -> Ticket:
        if self._ticket is None:
            raise UsageError("this buffer is closed; dr.open gives an open one")
        return self._ticket

    def _next_ticket(self) -> Ticket:
        ticket = Ticket.of(self._handle) if self._handle else self._require_ticket()
        return ticket.varied(self._copies)

    def _become_copy(self) -> None:
        """In a forked child, the parent's threads, locks and maps must never be touched again."""
        self._opening = threading.Lock()
        is_open = not self._handle.store.closed if self._handle else self._ticket is not None
        self._ticket = self._next_ticket() if is_open else None
        if self._handle:
            self._finalizer.detach()
            self._handle.store.backend.abandon()
            _abandoned.append(self._handle)
            self._handle = None

    def _connector_reader(self) -> View:
        return View(weakref.ref(self), None, None, 0)


def follow_forks(owner: Any) -> None:
    """Count each fork in `owner._copies`, and call `owner._become_copy()` in the child."""
    _owners.add(owner)


def _load_copy(kind: type[Copyable], ticket: Ticket, origin: Origin) -> Copyable:
    return kind(ticket.varied(origin.label()))


def _before_fork() -> None:
    for owner in list(_owners):
        owner._copies += 1


def _after_fork_in_child() -> None:
    for owner in list(_owners):
        owner._become_copy()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
