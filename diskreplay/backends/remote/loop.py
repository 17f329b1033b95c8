"""The event loop that carries a process's requests, and the connections that live on it.

It is not fsspec's own, which cannot resolve a host name once the interpreter starts to exit. That
is when a buffer that was left open has to close.
"""

import asyncio
import ctypes
import os
import selectors
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from diskreplay.backends.remote.progress import WatchfulLoop
from diskreplay.errors import storage_errors
from diskreplay.kernels import signals
from diskreplay.native.threads import Pool

Result = TypeVar("Result")
Item = TypeVar("Item")
Job = Coroutine[Any, Any, Result]

_BLOCKING_THREADS = 8
_CLOSING_SECONDS = 2


class _Process:
    def __init__(self) -> None:
        self.starting = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.clients: dict[int, Any] = {}  # Held here so that a child never frees them.
        self.shared: weakref.WeakValueDictionary[str, Connection] = weakref.WeakValueDictionary()


_process = _Process()


def _after_fork_in_child() -> None:
    """Freeing the parent's connections, even at exit, would shut them under the parent."""
    global _process
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_process))
    for client in _process.clients.values():
        detach_finalizers(client)
    _process = _Process()


os.register_at_fork(after_in_child=_after_fork_in_child)


def detach_finalizers(client: Any) -> None:
    """Keep a library from closing its client by itself."""
    for reference in weakref.getweakrefs(client):
        if isinstance(finalizer := getattr(reference, "__callback__", None), weakref.finalize):
            finalizer.detach()


class Connection:
    """Calls `close` with a library's client once no store refers to it."""

    def __init__(self, client: Any, close: Callable[[Any], Job[None]]) -> None:
        current()  # Closing needs it, and cannot report a failure.
        self.client = _process.clients[id(client)] = client
        weakref.finalize(self, _close, client, close, os.getpid())

    @classmethod
    def shared(cls, kind: Any, options: Mapping[str, Any]) -> "Connection":
        """Sharing bounds the sockets of a process that reads hundreds of stores."""
        environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        key = repr((options, environment))
        known = _process.shared.get(key)
        return known or _process.shared.setdefault(key, cls(kind(**options), kind.close))


def _close(client: Any, close: Callable[[Any], Job[None]], pid: int) -> None:
    async def close_and_forget() -> None:
        await close(client)
        del _process.clients[id(client)]

    if pid == os.getpid():
        closing = start(close_and_forget())
        if not threading.current_thread().is_alive():  # The main thread, running exit handlers.
            with suppress(TimeoutError):
                closing.result(_CLOSING_SECONDS)


def start(job: Job[Result]) -> Future[Result]:
    try:
        return asyncio.run_coroutine_threadsafe(job, current())
    except OSError:
        job.close()
        raise


def current() -> asyncio.AbstractEventLoop:
    """The process's loop, which starts when first needed."""
    if _process.loop is None:
        with _process.starting, storage_errors("open the sockets that serve buckets"):
            _process.loop = _process.loop or _new_loop()
    return _process.loop


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = WatchfulLoop(selectors.PollSelector())  # A child would share an epoll.
    loop.set_default_executor(pool := Pool("io", _BLOCKING_THREADS))
    for _ in range(_BLOCKING_THREADS):  # No thread can start once the interpreter exits.
        pool.grow()
    threading.Thread(target=loop.run_forever, name="diskreplay-io", daemon=True).start()
    return loop


def run(job: Job[Result]) -> Result:
    return finish(start(job))


def finish(future: Future[Result]) -> Result:
    try:
        with signals.Waiting():
            return future.result()
    finally:
        future.cancel()  # The caller may have been interrupted.


def run_ahead(
    jobs: Iterable[tuple[Job[Result], int]], most_jobs: int, most_bytes: int
) -> Iterator[Result]:
    """The results of (job, size) pairs, in order, with later jobs already under way."""
    running: deque[tuple[Future[Result], int]] = deque()
    try:
        for job, size in jobs:
            running.append((start(job), size))
            while len(running) >= most_jobs or sum(size for _, size in running) > most_bytes:
                yield running[0][0].result()
                running.popleft()
        while running:
            yield running[0][0].result()
            running.popleft()
    except Exception:
        wait([future for future, _ in running])  # So that the caller knows what was written.
        raise
    finally:
        for future, _ in running:
            future.cancel()


async def each(
    call: Callable[[Item], Awaitable[Result]], items: Iterable[Item], at_once: int
) -> list[Result]:
    """`call` on every item, a few at a time. The first failure stops the rest."""
    waiting, results = enumerate(items), {}

    async def work() -> None:
        for place, item in waiting:
            results[place] = await call(item)

    workers = [asyncio.ensure_future(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[place] for place in range(len(results))]
