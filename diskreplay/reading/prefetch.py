"""An endless stream of batches, read ahead on a thread, and delivered when they are taken."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile
from queue import SimpleQueue
from traceback import walk_stack
from typing import Any, TypeVar

from diskreplay.batch import Batch
from diskreplay.errors import Error
from diskreplay.reading.delivery import Order, Undelivered, drawn, fetch_ahead, read_ahead
from diskreplay.sampling.cursor import Lead
from diskreplay.sampling.population import Population
from diskreplay.store.writing.limiter import Held

Item = TypeVar("Item")


class _Stopped(Exception):
    pass


class Ahead:
    """The draws that one thread has made, and that have yet to be taken."""

    def __init__(self, order: Order) -> None:
        self._order, self._run = order, order.run
        self._made: deque[Undelivered] = deque()  # Changed only under the source's locks.
        self._is_stopped, self._process = False, os.getpid()

    def one_by_one(self) -> Undelivered:
        since, may_postpone = time.monotonic(), True
        while True:
            try:
                ahead = self._make(partial(read_ahead, self._order, may_postpone))
            except Held as held:
                held.wait(since)
                continue
            if ahead.decode():
                return ahead
            self._run(partial(self._leave, ahead, ahead.drop))
            may_postpone = False

    def downloading(self, depth: int) -> Iterator[Undelivered]:
        """From a bucket, several draws' requests are under way before the first is read.

        The two halves always alternate in the same way, so that timing changes no draw.
        """
        waiting: deque[Undelivered] = deque()
        while True:
            with suppress(Error):  # The whole draw is then made in its turn, and raises there.
                while len(waiting) < depth:
                    waiting.append(self._make(partial(fetch_ahead, self._order)))
            if not waiting:
                yield self.one_by_one()
                continue
            for hold in (ahead := waiting.popleft()).holds:
                hold.wait()
            self._run(partial(self._read, ahead))
            yield ahead

    def deliver(self, ahead: Undelivered) -> Batch:
        batch = self._run(partial(self._leave, ahead, ahead.deliver))
        return drawn(*self._order) if batch is None else batch

    def take(self, ahead: Undelivered, population: Population) -> Batch | None:
        """Deliver a draw for another thread. None if it has been dropped, or must be."""
        if ahead not in self._made:
            return None
        return self._leave(ahead, ahead.drop if ahead.lead.is_stale else ahead.deliver, population)

    def drop_all(self, population: Population) -> None:
        self._is_stopped = True
        while self._made:
            self._leave(ahead := self._made[-1], ahead.drop, population)

    def close(self) -> None:
        """The collector may do this in the middle of any call, or at exit, when a thread that
        holds the locks will never run again. The draws are then merely let go."""
        self._is_stopped = True
        if os.getpid() == self._process and not sys.is_finalizing() and not _is_inside_a_call():
            with suppress(Error):
                self._run(self.drop_all)

    def _make(self, make: Callable[[Population], Undelivered]) -> Undelivered:
        def note(population: Population) -> Undelivered:
            self._require_running()
            with (lead := Lead(population.cursors())).choosing():
                ahead = make(population)
            ahead.lead = lead
            self._made.append(ahead)
            return ahead

        return self._run(note)

    def _read(self, ahead: Undelivered, population: Population) -> None:
        self._require_running()
        ahead.read(population, may_postpone=False)
        ahead.holds = []

    def _require_running(self) -> None:
        if self._is_stopped:
            raise _Stopped

    def _leave(self, ahead: Undelivered, how: Callable[..., Any], population: Population) -> Any:
        if ahead in self._made:
            self._made.remove(ahead)
        try:
            return how(population)
        finally:
            ahead.lead.end()


def prefetched(order: Order, depth: int) -> Generator[Batch, None, None]:
    """Keeps up to `depth` batches ahead. An error is raised where its batch would have come."""
    while not depth:
        yield drawn(*order)
    while True:
        with closing(Ahead(order)) as ahead:
            if order.run(_gains_by_downloading):
                made = _until_fork(partial(next, ahead.downloading(depth)), 1)
            else:
                made = _until_fork(ahead.one_by_one, depth)
            with closing(made):
                # Once a state has been loaded, it starts again from there.
                yield from map(ahead.deliver, takewhile(lambda each: not each.lead.is_stale, made))


def drawn_ahead(draw: Callable[[], Item], depth: int) -> Generator[Item, None, None]:
    """As `prefetched`, for a draw that is made and counted elsewhere."""
    while True:
        yield from _until_fork(draw, depth) if depth else [draw()]


def _is_inside_a_call() -> bool:
    """Whether this thread is in the middle of the library's work, on any store."""
    frames = walk_stack(sys._getframe())  # noqa: SLF001
    modules = {str(frame.f_globals.get("__name__")) for frame, _ in frames} - {__name__}
    return any(name.startswith("diskreplay.") and ".integrations." not in name for name in modules)


def _gains_by_downloading(population: Population) -> bool:
    """Under `max_uses` or a rate limit, a draw depends on the steps of the ones before it."""
    stores = [part.store for part in population.parts.values()]
    is_remote = not all(store.backend.is_local for store in stores)
    return is_remote and not any(store.quota is not None or store.limiter for store in stores)


def _until_fork(draw: Callable[[], Item], depth: int) -> Generator[Item, None, None]:
    """A forked child has no thread, and the batches that are ready are its parent's."""
    ready: SimpleQueue[Item | BaseException] = SimpleQueue()
    wanted: SimpleQueue[None] = SimpleQueue()  # Unlike a semaphore, it is safe after a fork.
    process, is_stopped = os.getpid(), False

    def produce() -> None:
        try:
            while True:
                wanted.get()
                if is_stopped:
                    return
                ready.put(draw())
        except BaseException as error:
            ready.put(error)

    for _ in range(depth):
        wanted.put(None)
    threading.Thread(target=produce, name="diskreplay-prefetch", daemon=True).start()
    try:
        while os.getpid() == process:
            if isinstance(batch := ready.get(), BaseException):
                raise batch
            wanted.put(None)
            yield batch
    finally:
        is_stopped = True
        wanted.put(None)
