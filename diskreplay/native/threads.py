"""Threads that share the work of one large read or write."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

from diskreplay.native.maps import sparse_bytes

Result = TypeVar("Result")

_MOST_THREADS = 8
_THREAD_BYTES = 2**25  # Well over what a stack and the first frames take.


def core_count() -> int:
    """How many threads are worth having."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def started(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """A thread that does some work, or None if memory is short or the interpreter is exiting."""
    try:
        sparse_bytes(_THREAD_BYTES)  # `start` waits for ever if its thread finds no memory.
        thread = threading.Thread(target=work, name=f"diskreplay-{name}", daemon=True)
        thread.start()
    except (RuntimeError, MemoryError):
        return None
    return thread


def in_background(name: str, work: Callable[[], None]) -> threading.Thread | None:
    """Start some work on a thread. If none can be had, do it now."""
    if (thread := started(name, work)) is None:
        work()
    return thread


def is_ours() -> bool:
    """Whether this is one of the library's threads, and not the program's."""
    return threading.current_thread().name.startswith("diskreplay")


class Pool(ThreadPoolExecutor):
    """Daemon threads, for work that must go on while the interpreter exits, which the standard
    pool refuses. It is a subclass because asyncio takes no other kind.

    Each call starts a thread, if one can be had, until there are `size`.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._daemons: list[threading.Thread] = []

    def grow(self) -> None:
        if len(self._daemons) < self._size and (thread := started(self._name, self._serve)):
            self._daemons.append(thread)

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, partial(call, *args, **kwargs)))
        self.grow()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in self._daemons:
            self._calls.put(None)
        for thread in self._daemons if wait else ():
            thread.join()

    def each(self, work: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
        """Call `work` on each item, on this thread and any idle ones. A failure stops it."""
        waiting, results = deque(enumerate(items)), dict[int, Result]()

        def drain() -> None:
            try:
                while True:
                    try:
                        place, item = waiting.popleft()
                    except IndexError:
                        return
                    results[place] = work(item)
            finally:
                waiting.clear()

        helpers = []
        try:
            for _ in range(min(self._size, len(items) - 1)):
                helpers.append(self.submit(drain))
            drain()
        finally:
            waiting.clear()
            errors = [helper.exception() for helper in helpers if not helper.cancel()]
        for error in filter(None, errors):
            raise error
        return [results[place] for place in range(len(items))]

    def _serve(self) -> None:
        while self._serve_one():  # An idle thread keeps no call alive.
            pass

    def _serve_one(self) -> bool:
        if (task := self._calls.get()) is None:
            return False
        future, call = task
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        return True


def run_each(work: Callable[[Any], None], items: Sequence[Any], threads: int) -> None:
    """As `Pool.each`, on threads of its own, as the work may wait long."""
    with Pool("seal", threads - 1) as pool:
        pool.each(work, items)


def run_in_pieces(work: Callable[[int, int], Result], count: int, pieces: int) -> list[Result]:
    """Call `work(lo, hi)` over pieces of `range(count)`."""
    if pieces <= 1:
        return [work(0, count)]
    pieces = min(pieces, 4 * core_count())
    edges = [count * i // pieces for i in range(pieces + 1)]
    return _readers(os.getpid()).each(lambda i: work(edges[i], edges[i + 1]), range(pieces))


@cache
def _readers(process: int) -> Pool:
    """One for each process, as threads do not survive a fork."""
    return Pool("read", core_count() - 1)
