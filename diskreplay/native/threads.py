"""Threads that share the work of one large read or write."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from diskreplay.native.maps import sparse_bytes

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


class _Crew:
    """Daemon threads, as a `ThreadPoolExecutor` refuses work while the interpreter exits."""

    def __init__(self) -> None:
        self.size = core_count()
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        for _ in range(self.size - 1):  # Whoever asks for help does what no helper takes.
            started("read", self._serve)

    def _serve(self) -> None:
        while True:
            self.tasks.get()()


_crews: dict[int, _Crew] = {}


def run_each(work: Callable[[Any], None], items: Sequence[Any], threads: int) -> None:
    """Call `work` on each item, on threads of its own as it may wait long. A failure stops it."""
    waiting = deque(items)
    errors: list[BaseException] = []

    def drain() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                errors.append(error)

    helpers = [started("seal", drain) for _ in range(min(threads, len(items)) - 1)]
    drain()
    for helper in filter(None, helpers):
        helper.join()
    if errors:
        raise errors[0]


def run_in_pieces(work: Callable[[int, int], Any], count: int, pieces: int) -> list[Any]:
    """Call `work(lo, hi)` over pieces of `range(count)`, on this thread and any idle helpers."""
    if pieces <= 1:
        return [work(0, count)]
    if os.getpid() not in _crews:  # Threads do not survive a fork.
        _crews[os.getpid()] = _Crew()
    crew = _crews[os.getpid()]
    pieces = min(pieces, 4 * crew.size)
    waiting = [(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)][::-1]
    results: list[Any] = []
    helping = [threading.Lock() for _ in range(min(crew.size, pieces) - 1)]

    def drain() -> None:
        while waiting:
            try:
                bounds = waiting.pop()
            except IndexError:
                return
            results.append(work(*bounds))

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                drain()
            except Exception as error:
                results.append(error)

    try:
        for busy in helping:
            crew.tasks.put(lambda busy=busy: assist(busy))  # type: ignore[misc]
        drain()
    finally:
        waiting.clear()
        for busy in helping:  # A helper that has not started will find nothing left to do.
            with busy:
                pass
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results
