"""Each episode's live steps in a row, so that the k-th is found without following k links.

An episode is listed when it is first asked about. Its roster is checked at each use, and so needs
no news of changes.
"""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.lookups import members_of
from diskreplay.index.records import OPEN
from diskreplay.kernels import rosters
from diskreplay.native import maps

# As `Roster` in kernels/native.pxd.
_COLUMNS = 6
_LEAST_ROOM = 64


class Places(NamedTuple):
    """Some steps' entries in `members`, and how many of their episodes' come before and after."""

    entries: Array
    before: Array
    after: Array
    members: Array

    def shifted(self, by: Array) -> Array:
        moves = np.minimum(np.maximum(by, -self.before), self.after)
        return self.members[self.entries + moves].astype(np.int64)

    def within(self, visible: Array) -> "Places":
        """Lists the steps' episodes anew, with only the members that are among sorted positions."""
        firsts, one_step, episode = np.unique(
            self.entries - self.before, return_index=True, return_inverse=True
        )
        sizes = (self.before + self.after + 1)[one_step]
        starts = sizes.cumsum() - sizes
        members = self.members[np.arange(sizes.sum()) + (firsts - starts).repeat(sizes)]
        is_visible = visible.take(visible.searchsorted(members), mode="clip") == members
        ranks = np.concatenate([[0], is_visible.cumsum()])
        entries = ranks[starts[episode] + self.before]
        before, after = entries - ranks[starts][episode], ranks[starts + sizes][episode] - entries
        return Places(entries, before, after - 1, members[is_visible])


class Rosters:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._forget()

    def places(self, positions: Array, visible: Array | None) -> Places:
        """For loaded, live steps. If only some sorted positions are `visible`, no others count."""
        entries, before, after = self._locate(positions)
        places = Places(entries, before, after, self._members)
        return places if visible is None else places.within(visible)

    def _locate(self, positions: Array) -> Array:
        """Rows of the steps' entries, and of the steps before and after them."""
        index, episodes = self._index, self._index.episodes
        if episodes.absent:
            episodes.load_ids(index.steps.column("episode", positions))
        fits = self._base <= episodes.start and episodes.count <= self._base + len(self._rosters)
        if not fits or self._layout != index.layout or self._used > 8 * len(index) + 2**16:
            self._forget()
        for _ in range(2):
            found, stale = rosters.locate(
                index, self._rosters, self._base, self._members, positions
            )
            if not stale:
                return found
            self._list(np.unique(stale))
        raise episodes.directory.damaged(stale[0] >> episodes.shift, "a link leads astray")

    def _forget(self) -> None:
        """Memory comes back this way, as episodes leave or are listed again."""
        index, episodes = self._index, self._index.episodes
        self._base, self._layout, self._used = episodes.start, index.layout, 0
        shape = 2 * (episodes.count - episodes.start) + _LEAST_ROOM, _COLUMNS
        self._rosters, self._members = maps.zero_array(shape, np.int64), np.zeros(1, np.int32)

    def _list(self, records: Array) -> None:
        episodes = self._index.episodes.read(records)
        members, live = members_of(self._index.steps, episodes), episodes["live"].astype(np.int64)
        rooms = np.where(episodes["ended"] == OPEN, 2 * live + _LEAST_ROOM, live)
        ends, stops = self._used + rooms.cumsum(), live.cumsum()
        if ends[-1] > len(self._members):
            longer = maps.zero_array((2 * int(ends[-1]),), np.int32)
            longer[: self._used] = self._members[: self._used]
            self._members = longer
        starts = ends - rooms
        self._members[np.arange(len(members)) + (starts - stops + live).repeat(live)] = members
        edges = members[stops - live], members[stops - 1]
        rows = np.stack([episodes["id"], *edges, starts, starts + live, ends], axis=1)
        self._rosters[records - self._base], self._used = rows, int(ends[-1])
