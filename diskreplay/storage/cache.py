"""Decoded chunks, kept under a byte budget."""

import heapq
from collections import OrderedDict

import numpy as np

from diskreplay.batch import Array

# The chunk's shard, the row where it ends there, and the array's path. Later keys are newer.
Key = tuple[int, int, str]

_ENTRY_OVERHEAD = 256
# Neighbouring reads of a scan share a chunk at their border. That is not reuse.
_REUSE_DISTANCE = 2


class HotCache:
    """A cache that a scan cannot churn.

    Chunks that were used again are protected, up to half of the budget, and the least recently
    used of them loses that standing. Of the rest, those with the oldest steps leave first. So a
    scan, which reads each chunk once, displaces neither reused chunks nor recent steps.

    Attributes:
        lent: the part of the budget, at most half, that a bucket's small fields take.
        listings: on a disk, the bytes that delta chunks' listings take instead, and may take.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.size = self.lent = self.hits = self.misses = 0
        self.listings = np.array([0, budget // 2], np.int64)
        self._chunks: dict[Key, Array] = {}
        self._protected: OrderedDict[Key, int] = OrderedDict()
        self._protected_size = 0
        self._unprotected: list[Key] = []  # A heap. Entries promoted since are skipped.
        self._queued: set[Key] = set()
        self._last_read: OrderedDict[Key, int] = OrderedDict()
        self._reads = 0
        self._signature: object = None

    def begin_read(self, signature: object) -> None:
        """`signature` tells a read that repeats the one before it, which is reuse."""
        self._reads += _REUSE_DISTANCE if signature == self._signature else 1
        self._signature = signature

    def get(self, key: Key) -> Array | None:
        chunk = self._chunks.get(key)
        if chunk is None:
            self.misses += 1
        else:
            self.hits += 1
            self._note_use(key)
        return chunk

    def put(self, key: Key, chunk: Array) -> None:
        if key in self._chunks or _cost(chunk) > self.budget // 2:
            return
        self._chunks[key] = chunk
        self.size += _cost(chunk)
        self._queue(key)
        self._note_use(key)
        while self.size > self.budget - min(self.lent + self.listings[0], self.budget // 2):
            oldest = heapq.heappop(self._unprotected)
            self._queued.remove(oldest)
            if oldest not in self._protected:
                self.size -= _cost(self._chunks.pop(oldest))
        self.listings[1] = min(self.budget - self.size, self.budget // 2)

    def _note_use(self, key: Key) -> None:
        if key in self._protected:
            self._protected.move_to_end(key)
            return
        reused = self._reads - self._last_read.pop(key, self._reads) >= _REUSE_DISTANCE
        if reused:
            self._protect(key)
            return
        self._last_read[key] = self._reads
        while len(self._last_read) > 2 * len(self._chunks):
            self._last_read.popitem(last=False)

    def _protect(self, key: Key) -> None:
        self._protected[key] = _cost(self._chunks[key])
        self._protected_size += self._protected[key]
        while self._protected_size > self.budget // 2:
            demoted, cost = self._protected.popitem(last=False)
            self._protected_size -= cost
            self._queue(demoted)

    def _queue(self, key: Key) -> None:
        if key not in self._queued:
            self._queued.add(key)
            heapq.heappush(self._unprotected, key)


def _cost(chunk: Array) -> int:
    return chunk.nbytes + _ENTRY_OVERHEAD
