"""Each step's number within its episode, which is worked out for the episodes that need it.

Steps are counted from the episode's start or, after a gap, back from its end. A stretch that is cut
off from both is counted from its own first step. So a number follows from the stored records alone.
"""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.lookups import find_episodes, members_of
from diskreplay.index.records import FIRST, GAP_AFTER, GAP_BEFORE, LAST, LIVE
from diskreplay.index.table import Table
from diskreplay.kernels import tables
from diskreplay.native import maps


class Numbers:
    """`_known[position - _base]` is a step's number plus 1, or 0 until it is asked for."""

    def __init__(self, steps: Table, episodes: Table) -> None:
        self._steps, self._episodes, self._watch = steps, episodes, steps.watch()
        self._known, self._base = np.zeros(0, np.uint32), 0

    def of(self, positions: Array) -> Array:
        """For live steps, which are loaded."""
        self.catch_up()
        if tables.extend_numbers(self._steps, positions, self._known, self._base):
            self._renumber(positions[self._known[positions - self._base] == 0])
        return self._known[positions - self._base] - 1

    def catch_up(self) -> None:
        """Follow removals. Whoever else watches the steps hears of those whose number changes."""
        steps = self._steps
        if (changed := steps.news(self._watch)) is None:
            self._known, changed = self._known[:0], np.zeros(0, np.int64)
        if steps.count - self._base > len(self._known) or not len(self._known):
            kept = self._known[steps.start - self._base :]
            self._known = maps.zero_bytes(8 * (steps.count - steps.start + 1)).view(np.uint32)
            self._known[: len(kept)], self._base = kept, steps.start
        changed = changed[(changed >= steps.start) & (changed < steps.count)]
        try:
            if len(doubtful := self._doubtful(changed[self._known[changed - self._base] > 0])):
                steps.announce(self._renumber(doubtful))
        except BaseException:
            self._watch.give_up()
            raise

    def _doubtful(self, changed: Array) -> Array:
        """The steps at a stretch's edge whose numbers are not plainly still right."""
        if not len(changed):
            return changed
        flags = self._steps.read(changed)["flags"]
        is_edge = (flags & LIVE != 0) & (flags & (FIRST | LAST | GAP_BEFORE | GAP_AFTER) != 0)
        changed, flags = changed[is_edge], flags[is_edge]
        episodes = self._episodes_of(self._steps.column("episode", changed))
        numbers = self._known[changed - self._base] - 1
        is_oldest = (episodes["first"] == changed) & (
            numbers == episodes["length"] - episodes["live"]
        )
        before = np.where(flags & FIRST, numbers != 0, (flags & GAP_BEFORE != 0) & ~is_oldest)
        after = np.where(flags & LAST, numbers != episodes["length"] - 1, flags & GAP_AFTER != 0)
        return changed[before | after]

    def _episodes_of(self, ids: Array) -> Array:
        return self._episodes.read(find_episodes(self._episodes, ids))

    def _renumber(self, positions: Array) -> Array:
        """Number these steps' episodes whole. Returns the steps that had another number."""
        episodes = self._episodes_of(np.unique(self._steps.column("episode", positions)))
        members = members_of(self._steps, episodes)
        flags, places = self._steps.column("flags", members), np.arange(len(members))
        ends = episodes["live"].cumsum(dtype=np.int64)
        begins = flags & GAP_BEFORE != 0
        begins[ends - episodes["live"]] = True
        starts = np.maximum.accumulate(places * begins)
        # A last stretch that reaches the episode's end, and not its start, is counted back.
        reaches_end = flags[ends - 1] & (GAP_AFTER | LAST) != GAP_AFTER
        is_counted_back = reaches_end & (flags[starts[ends - 1]] & FIRST == 0)
        shifts = np.zeros(len(members), np.int64)
        shifts[starts[ends - 1]] = is_counted_back * (episodes["length"] - ends + starts[ends - 1])
        before = self._known[members - self._base]
        self._known[members - self._base] = after = places - starts + shifts[starts] + 1
        return members[(before != after) & (before > 0)]
