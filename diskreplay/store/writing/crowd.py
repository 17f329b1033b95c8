"""How many streams a writer has at once, which decides the length of its tail."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.records import ENDING


class Crowd:
    """Streams whose episodes end within half of the tail need no more room, and do not count.

    Attributes:
        size: the most streams that have been seen to be in mid-episode together.
        endings: the episodes that have ended since the last count.
    """

    def __init__(self) -> None:
        self.size = self.endings = 0
        self._owners: list[Array] = []
        self._events: list[Array] = []

    def watch(self, owners: Array, events: Array) -> None:
        self._owners.append(owners)
        self._events.append(events)

    def count(self) -> None:
        """Learn from the steps that were watched, and forget them."""
        if self._owners:
            owners = np.concatenate(self._owners)
            streams = np.count_nonzero(np.bincount(owners - owners.min()))
            self.endings += int(np.count_nonzero(np.concatenate(self._events) & ENDING))
            self.size = max(self.size, int(streams) - self.endings)
        self._owners, self._events, self.endings = [], [], 0
