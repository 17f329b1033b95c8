"""The steps that a view covers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.lookup import start_of_newest


class Scope(NamedTuple):
    """The `size` live steps at positions `lo` to `hi`, or those of them in sorted `members`."""

    lo: int
    hi: int
    size: int
    members: Array | None = None

    def positions(self, index: Index) -> Array:
        return index.live_positions(self.lo, self.hi) if self.members is None else self.members

    def holds(self, positions: Array) -> Array:
        if self.members is None:
            return (positions >= self.lo) & (positions < self.hi)
        if self.size == 0:
            return np.zeros(positions.shape, bool)
        found = np.minimum(np.searchsorted(self.members, positions), self.size - 1)
        return self.members[found] == positions


@dataclass(frozen=True)
class Subset:
    """The newest `last` steps of some episodes of a parent subset. None means all."""

    last: int | None = None
    episodes: Array | None = None
    parent: "Subset | None" = None

    @property
    def names_episodes(self) -> bool:
        return self.episodes is not None or bool(self.parent and self.parent.names_episodes)

    def resolve(self, index: Index) -> Scope:
        scope = self.parent.resolve(index) if self.parent else everything(index)
        if self.episodes is not None:
            records = index.find_episodes(self.episodes)
            members = np.sort(index.episode_positions(records[records >= 0]))
            members = members[scope.holds(members)]
            scope = Scope(scope.lo, scope.hi, len(members), members)
        if self.last is None or self.last >= scope.size:
            return scope
        if scope.members is not None:
            return Scope(scope.lo, scope.hi, self.last, scope.members[-self.last :])
        if scope.size == scope.hi - scope.lo:
            return Scope(scope.hi - self.last, scope.hi, self.last)
        start = start_of_newest(index.steps.data, scope.lo, scope.hi, self.last)
        return Scope(start, scope.hi, self.last)


def everything(index: Index) -> Scope:
    return Scope(index.head, index.steps.count, len(index))


def episodes_in(index: Index, scope: Scope, whole: bool = False) -> Array:
    """The records of the episodes with a step in scope. `whole`: with all they ever had there."""
    records = index.episode_records()
    chosen = np.flatnonzero(records["live"] == records["length"] if whole else records["live"])
    if scope.size == len(index):
        return chosen
    if whole:  # A scope that holds a step of an episode holds all its later ones.
        return chosen[scope.holds(records["first"][chosen])]
    return index.find_episodes(np.unique(index.steps.data["episode"][scope.positions(index)]))
