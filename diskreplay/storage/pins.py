"""What a store's checkpoints keep from being deleted, in a form that is quick to ask."""

from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import Any

import numpy as np

from diskreplay.batch import Array


class Pins:
    """Follows the entries of the ledger of checkpoints."""

    def __init__(self, entries: Iterable[dict[str, Any]]) -> None:
        self._chains: list[tuple[int, int]] = []  # Each one's commit and base, in order.
        self._segments = np.zeros(0, np.int32)  # By number, how many pin it.
        for entry in entries:
            self.add(entry)

    def add(self, entry: dict[str, Any]) -> None:
        insort(self._chains, (entry["commit"], entry["base"]))
        self._count(entry, 1)

    def remove(self, entry: dict[str, Any]) -> None:
        del self._chains[bisect_left(self._chains, (entry["commit"], entry["base"]))]
        self._count(entry, -1)

    def segments(self, numbers: Array) -> Array:
        """Which of some segments are pinned."""
        return np.append(self._segments, np.int32(0)).take(numbers, mode="clip") > 0

    def holds_commit(self, number: int) -> bool:
        """Chains with different bases never overlap, so the next checkpoint decides."""
        at = bisect_left(self._chains, (number, 0))
        return at < len(self._chains) and self._chains[at][1] <= number

    def names_commit_in(self, commits: range) -> bool:
        at = bisect_left(self._chains, (commits.start, 0))
        return at < len(self._chains) and self._chains[at][0] < commits.stop

    def _count(self, entry: dict[str, Any], change: int) -> None:
        for start, stop in entry["segments"]:
            if stop > len(self._segments):
                self._segments = np.pad(self._segments, (0, stop - len(self._segments)))
            self._segments[start:stop] += change
