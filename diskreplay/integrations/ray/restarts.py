"""Opening a store again after its actor has died, while the dead writer's lease may still hold."""

import time
from collections.abc import Callable

from diskreplay.buffer import Buffer
from diskreplay.errors import LockedError
from diskreplay.store.overview import dead_writer_seconds

_POLL_SECONDS = 0.2
_MARGIN_SECONDS = 10


def reopened(open_store: Callable[[], Buffer]) -> Buffer:
    deadline = time.monotonic() + dead_writer_seconds() + _MARGIN_SECONDS
    while True:
        try:
            return open_store()
        except LockedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)
