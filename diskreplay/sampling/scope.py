"""The steps of one store that a view covers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.conditions import Conditions
from diskreplay.index.index import Index
from diskreplay.index.records import EPOCH, LIVE_EPISODES
from diskreplay.kernels import choosing
from diskreplay.sampling.members import Members, among
from diskreplay.sampling.reading import Reach

# A step's *rank* is a keyed hash of its id, below this. Ranks shuffle steps with no memory.
RANKS = 2**63 - 1


class Scope(NamedTuple):
    """The `size` live steps at positions `lo` to `hi`, or those of them in sorted `members`.

    From one `era` to the same, steps only come, go, or are passed by `first`.
    """

    lo: int
    hi: int
    size: int
    members: Array | None = None
    era: int = 0

    @property
    def first(self) -> int:
        """No lower position is in scope."""
        if self.members is None:
            return self.lo
        return int(self.members[0]) if self.size else self.hi

    def positions(self, index: Index) -> Array:
        if self.members is None:
            return index.live_positions(self.lo, self.hi)
        index.steps.load(self.members)
        return self.members

    def holds(self, positions: Array) -> Array:
        if self.members is None:
            return (positions >= self.lo) & (positions < self.hi)
        return among(positions, self.members)

    def eligible(self, index: Index, reach: Reach) -> Array:
        positions = self.positions(index)
        return positions[have_windows(index, positions, reach)]

    def id_spans(self, index: Index) -> list[tuple[int, int]]:
        """A crash or a rewind skips whole epochs of ids, which are left out."""
        lo, hi = self.first, self.hi
        if self.size and self.members is not None:
            hi = int(self.members[-1]) + 1
        spans: list[tuple[int, int]] = []
        while self.size and lo < hi:
            start = _id_at(index, lo)
            epoch = start - start % EPOCH
            lo = min(index.position_from(epoch + EPOCH), hi)
            resumed = epoch + spans[-1][1] % EPOCH if spans else start
            spans.append((min(start, resumed), _id_at(index, lo - 1) + 1))
        return spans


@dataclass(frozen=True)
class Subset:
    """The newest `last` steps of some episodes of a parent subset. None means all.

    The episodes must also meet the conditions `where`, which are turned into ids before `resolve`.
    """

    last: int | None = None
    episodes: Array | None = None
    parent: "Subset | None" = None
    where: Conditions = ()
    witnesses: Any = None  # Which episodes those ids meant when they were chosen.

    @property
    def names_episodes(self) -> bool:
        is_own = self.episodes is not None or bool(self.where)
        return is_own or bool(self.parent and self.parent.names_episodes)

    @property
    def conditions(self) -> list[Conditions]:
        """Those of each subset in the chain that has any."""
        return [self.where] * bool(self.where) + (self.parent.conditions if self.parent else [])

    def with_matches(self, matches: Sequence[Array]) -> "Subset":
        """With the ids that meet each of the `conditions` in their place."""
        parent = self.parent and self.parent.with_matches(matches[bool(self.where) :])
        return Subset(
            self.last, self.episodes, Subset(None, matches[0], parent) if self.where else parent
        )

    def resolve(self, index: Index, memory: dict[int, Members], depth: int = 0) -> Scope:
        """`memory` keeps, between calls, what spares listing the episodes' steps again."""
        scope = self.parent.resolve(index, memory, depth + 1) if self.parent else everything(index)
        if self.episodes is not None:
            known = memory.get(depth) or memory.setdefault(depth, Members(index))
            members = known.of(self.episodes)
            members = members[members.searchsorted(scope.lo) :]
            members = members if scope.members is None else members[scope.holds(members)]
            scope = Scope(scope.lo, scope.hi, len(members), members, scope.era + known.regroupings)
        if self.last is None or self.last >= scope.size:
            return scope
        if scope.members is not None:
            return Scope(scope.lo, scope.hi, self.last, scope.members[-self.last :], scope.era)
        if scope.size == scope.hi - scope.lo:
            return Scope(scope.hi - self.last, scope.hi, self.last)
        start = index.start_of_newest(scope.lo, scope.hi, self.last)
        return Scope(start, scope.hi, self.last)


def narrowed(subset: Subset | None, choice: Subset) -> Subset | None:
    return (
        subset
        if choice.last is None and not choice.names_episodes
        else replace(choice, parent=subset)
    )


def everything(index: Index) -> Scope:
    return Scope(index.head, index.steps.count, len(index))


def episodes_in(index: Index, scope: Scope, whole: bool = False) -> Array:
    """The records of the episodes with a step in scope. `whole`: with all they ever had there."""
    if scope.size < len(index) and (not whole or scope.size < index.counters[LIVE_EPISODES]):
        chosen = index.find_episodes(np.unique(index.describe(scope.positions(index)).episodes))
        return chosen[are_whole(index, scope, chosen)] if whole else chosen
    records = index.episodes.all()
    chosen = np.flatnonzero(records["live"] == records["length"] if whole else records["live"])
    chosen += index.episodes.start
    return chosen if scope.size == len(index) else chosen[are_whole(index, scope, chosen)]


def are_whole(index: Index, scope: Scope, records: Array) -> Array:
    """A scope that holds a step of an episode holds all its later ones. -1 is no episode."""
    episodes = index.episodes.read(records)
    is_intact = (records >= 0) & (episodes["live"] == episodes["length"])
    return is_intact & scope.holds(episodes["first"].astype(np.int64))


def have_windows(index: Index, positions: Array, reach: Reach) -> Array:
    """Whether each position is a live step whose window has lost nothing."""
    index.load_around(positions, reach.back, reach.ahead, reach.across)
    marks = choosing.are_whole(index.steps, positions, reach)
    if reach.stride > 1:
        marks[marks] = index.numbers.of(positions[marks]) % reach.stride == 0
    return marks


def _id_at(index: Index, position: int) -> int:
    return int(index.describe(np.array([position])).ids[0])
