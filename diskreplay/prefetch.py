"""An endless stream of batches, drawn ahead on a thread."""

import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue

from diskreplay.batch import Batch


def prefetched(draw: Callable[[], Batch], depth: int) -> Generator[Batch, None, None]:
    """Keeps up to `depth` batches ready. An error is raised where its batch would have come."""
    if depth == 0:
        while True:
            yield draw()
    ready: SimpleQueue[Batch | BaseException] = SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def produce() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put(draw())
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=produce, name="diskreplay-prefetch", daemon=True).start()
    try:
        while not isinstance(batch := ready.get(), BaseException):
            room.release()
            yield batch
        raise batch
    finally:
        stopped.set()
        room.release()
