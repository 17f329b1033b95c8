"""The dead records among the live ones, by which a step's rank in age gives its position."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import LIVE


class Holes:
    """Kept up to date at the cost of what changes. Those before the oldest step do not matter."""

    def __init__(self, index: Index) -> None:
        self._index, self._watch = index, index.steps.watch()
        self._dead = self._live_before = np.zeros(0, np.int64)
        self._end = 0

    def live_from(self, start: int, ranks: Array) -> Array:
        """The positions of the live steps that have these ranks among those from `start` on."""
        try:
            self._catch_up()
        except BaseException:
            self._watch.give_up()
            raise
        ranks = ranks + (start - self._dead.searchsorted(start))
        return ranks + self._live_before.searchsorted(ranks, "right")

    def _catch_up(self) -> None:
        steps, head = self._index.steps, self._index.head
        if (changed := steps.news(self._watch)) is None:
            changed = self._dead = self._live_before = self._dead[:0]
            self._end = 0
        first, self._end = max(self._end, head), steps.count
        steps.load_range(first, steps.count)
        changed = changed[changed.searchsorted(head) : changed.searchsorted(first)]
        died = changed[steps.read(changed)["flags"] & LIVE == 0]
        came_dead = first + np.flatnonzero(steps.span(first, steps.count)["flags"] & LIVE == 0)
        if len(died) or len(came_dead):
            kept = self._dead[self._dead.searchsorted(head) :]
            dead = np.sort(np.concatenate([kept, died, came_dead]), kind="stable")
            self._dead = dead[np.diff(dead, prepend=-1) != 0]
            self._live_before = self._dead - np.arange(len(self._dead))
