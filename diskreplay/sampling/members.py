"""The positions of the steps of some episodes, kept up to date at the cost of what changes."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import LIVE

_NONE = np.zeros(0, np.int64)


class Members:
    """Attributes:
    regroupings: rises when steps that were already there join or leave with their episode.
    """

    def __init__(self, index: Index) -> None:
        self.regroupings = 0
        self._index, self._watch = index, index.steps.watch()
        self._episodes = self._room = _NONE
        self._start = self._stop = self._end = 0

    def of(self, episodes: Array) -> Array:
        """Sorted, as the episodes' ids must be. Good until the next call."""
        index = self._index
        try:
            changed = index.steps.news(self._watch)
            joined = left = _NONE
            if episodes is not self._episodes:
                joined = episodes[~among(episodes, self._episodes)]
                left = self._episodes[~among(self._episodes, episodes)]
            if changed is None or (len(left) and (index.find_episodes(left) >= 0).any()):
                self._hold(self._positions_of(episodes))
                self.regroupings += 1
            else:
                self._remove(changed)
                self._add(episodes, joined)
        except BaseException:
            self._watch.give_up()
            raise
        self._episodes, self._end = episodes, index.steps.count
        return self._held()

    def _held(self) -> Array:
        return self._room[self._start : self._stop]

    def _hold(self, positions: Array) -> None:
        self._room = np.empty(len(positions) * 5 // 4 + 64, np.int64)
        self._room[: len(positions)], self._start, self._stop = positions, 0, len(positions)

    def _positions_of(self, episodes: Array) -> Array:
        records = self._index.find_episodes(episodes)
        return np.sort(self._index.episode_positions(records[records >= 0]), kind="stable")

    def _remove(self, changed: Array) -> None:
        index = self._index
        self._start += int(self._held().searchsorted(index.head))
        changed = changed[among(changed, self._held())]
        if len(dead := changed[index.steps.read(changed)["flags"] & LIVE == 0]):
            self._hold(np.delete(self._held(), self._held().searchsorted(dead)))

    def _add(self, episodes: Array, joined: Array) -> None:
        fresh = self._index.live_positions(self._end)
        fresh = fresh[among(self._index.steps.column("episode", fresh), episodes)]
        if len(joined) and len(older := self._positions_of(joined)) and older[0] < self._end:
            # Only the members from the first of these on have to move.
            keep = int(self._held().searchsorted(older[0]))
            fresh = np.unique(np.concatenate([self._held()[keep:], older, fresh]))
            self._stop, self.regroupings = self._start + keep, self.regroupings + 1
        if self._stop + len(fresh) > len(self._room):
            self._hold(np.append(self._held(), fresh))
        else:
            self._room[self._stop : self._stop + len(fresh)] = fresh
            self._stop += len(fresh)


def among(wanted: Array, known: Array) -> Array:
    """Which values are in a sorted array."""
    if not len(known):
        return np.zeros(wanted.shape, bool)
    return known.take(known.searchsorted(wanted), mode="clip") == wanted
