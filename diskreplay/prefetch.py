"""An endless stream of batches, drawn ahead on a thread."""

import os
import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue

from diskreplay.batch import Batch


def prefetched(draw: Callable[[], Batch], depth: int) -> Generator[Batch, None, None]:
    """Keeps up to `depth` batches ready. An error is raised where its batch would have come."""
    while True:
        if depth:
            yield from _until_fork(draw, depth)
        else:
            yield draw()


def _until_fork(draw: Callable[[], Batch], depth: int) -> Generator[Batch, None, None]:
    """A forked child has no thread, and the batches that are ready are its parent's."""
    ready: SimpleQueue[Batch | BaseException] = SimpleQueue()
    wanted: SimpleQueue[None] = SimpleQueue()  # Unlike a semaphore, it is safe after a fork.
    process, is_stopped = os.getpid(), False

    def produce() -> None:
        try:
            while wanted.get() or not is_stopped:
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
