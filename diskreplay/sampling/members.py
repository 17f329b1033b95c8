"""The positions of some of a store's steps, kept up to date at the cost of what changes."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import LIVE

_NONE = np.zeros(0, np.int64)


class Positions:
    """Sorted positions with room to grow, as of when the index had `_end` steps."""

    def __init__(self, index: Index) -> None:
        self._index, self._watch = index, index.steps.watch()
        self._room = _NONE
        self._start = self._stop = self._end = 0

    def _held(self) -> Array:
        return self._room[self._start : self._stop]

    def _hold(self, positions: Array) -> None:
        self._room = np.empty(len(positions) * 5 // 4 + 64, np.int64)
        self._room[: len(positions)], self._start, self._stop = positions, 0, len(positions)

    def _append(self, fresh: Array) -> None:
        if self._stop + len(fresh) > len(self._room):
            self._hold(np.append(self._held(), fresh))
        else:
            self._room[self._stop : self._stop + len(fresh)] = fresh
            self._stop += len(fresh)

    def _drop(self, positions: Array) -> None:
        """They must be held. Dropping the oldest copies nothing."""
        places = np.unique(self._held().searchsorted(positions))
        if places[-1] < len(places):
            self._start += len(places)
        else:
            self._hold(np.delete(self._held(), places))

    def _drop_dead(self, changed: Array) -> None:
        index = self._index
        self._start += int(self._held().searchsorted(index.head))
        changed = changed[among(changed, self._held())]
        if len(dead := changed[index.steps.read(changed)["flags"] & LIVE == 0]):
            self._drop(dead)


class Members(Positions):
    """The steps of some episodes.

    Attributes:
        regroupings: rises when steps that were already there join or leave with their episode.
    """

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self.regroupings, self._episodes = 0, _NONE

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
                self._drop_dead(changed)
                self._add(episodes, joined)
        except BaseException:
            self._watch.give_up()
            raise
        self._episodes, self._end = episodes, index.steps.count
        return self._held()

    def _positions_of(self, episodes: Array) -> Array:
        records = self._index.find_episodes(episodes)
        return np.sort(self._index.episode_positions(records[records >= 0]), kind="stable")

    def _add(self, episodes: Array, joined: Array) -> None:
        fresh = self._index.live_positions(self._end)
        fresh = fresh[among(self._index.steps.column("episode", fresh), episodes)]
        if len(joined) and len(older := self._positions_of(joined)) and older[0] < self._end:
            # Only the members from the first of these on have to move.
            keep = int(self._held().searchsorted(older[0]))
            fresh = np.unique(np.concatenate([self._held()[keep:], older, fresh]))
            self._stop, self.regroupings = self._start + keep, self.regroupings + 1
        self._append(fresh)


class Unspent(Positions):
    """The live steps, less those that are used up and wait for a checkpoint to remove them."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._spent_ids: list[Array] = []
        self._version = -1  # Of the index, when the positions were last brought up to date.

    def spend(self, positions: Array) -> None:
        index = self._index
        self._spent_ids.append(index.steps.column("id", positions))
        index.steps.announce(np.unique(positions))  # Whatever follows a scope must weigh them anew.
        index.version += 1
        try:
            if len(held := positions[among(positions, self.positions())]):
                self._drop(held)
        except BaseException:
            self._start_again()
            raise

    def remove_spent(self) -> None:
        self._index.remove(self._spent(), by_hand=False)
        self._spent_ids = []

    def positions(self) -> Array:
        """Sorted. Good until the next call."""
        index = self._index
        if self._version != index.version:
            try:
                if (changed := index.steps.news(self._watch)) is None:
                    live = index.live_positions()
                    self._hold(live[~among(live, np.sort(self._spent()))])
                else:
                    self._drop_dead(changed)
                    self._append(index.live_positions(self._end))
            except BaseException:
                self._start_again()
                raise
            self._version, self._end = index.version, index.steps.count
        return self._held()

    def _spent(self) -> Array:
        """Their positions, with -1 for any that have been deleted."""
        return self._index.find(np.concatenate([_NONE, *self._spent_ids]))

    def _start_again(self) -> None:
        self._version = -1
        self._watch.give_up()


def among(wanted: Array, known: Array) -> Array:
    """Which values are in a sorted array."""
    if not len(known):
        return np.zeros(wanted.shape, bool)
    return known.take(known.searchsorted(wanted), mode="clip") == wanted
