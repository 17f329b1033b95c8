"""The steps of one store that a view covers."""

from typing import Any, NamedTuple

import numpy as np

from diskreplay.base.conditions import Conditions
from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import EPOCH, LIVE_EPISODES
from diskreplay.kernels import choosing
from diskreplay.sampling.members import among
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

    def between(self, lo: int, hi: int) -> Array:
        """The positions there that it `holds`. It loads nothing, so some may be dead."""
        if self.members is None:
            return np.arange(max(lo, self.lo), min(hi, self.hi))
        return self.members[slice(*self.members.searchsorted([lo, hi]))]

    def among(self, positions: Array, era: int) -> "Scope":
        """Only the steps at some sorted, live positions, which have an era of their own."""
        members = positions[positions.searchsorted(self.lo) :]
        members = members if self.members is None else members[self.holds(members)]
        return Scope(self.lo, self.hi, len(members), members, self.era + era)

    def has_regrouped_since(self, old: "Scope") -> bool:
        """Whether older steps may have joined. Eras do not show it in a set, whose views are made
        anew at each change."""
        if self.era != old.era:
            return True
        if self.members is None or np.may_share_memory(self.members, old.members):
            return False
        return not old.holds(self.members[: self.members.searchsorted(old.hi)]).all()

    def newest(self, index: Index, count: int) -> "Scope":
        lo, hi, size, members, era = self
        if count >= size:
            return self
        if members is not None:
            return Scope(lo, hi, count, members[-count:], era)
        start = hi - count if size == hi - lo else index.start_of_newest(lo, hi, count)
        return Scope(start, hi, count)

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


class Subset(NamedTuple):
    """The newest `last` steps that meet `steps`, in those of some episodes that meet `where`.

    A view has a tuple of these, each of which chooses among the steps that the one before leaves.
    """

    last: int | None = None
    episodes: Array | None = None
    where: Conditions = ()
    steps: Conditions = ()
    witnesses: Any = None  # Which episodes those ids meant when they were chosen.

    @property
    def names_episodes(self) -> bool:
        return self.episodes is not None or bool(self.where)


def narrowed(subsets: tuple[Subset, ...], choice: Subset) -> tuple[Subset, ...]:
    is_all = choice.last is None and not choice.names_episodes and not choice.steps
    return subsets if is_all else (*subsets, choice)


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
