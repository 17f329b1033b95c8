"""The limit of `max_uses`, which holds even where the draws of one call overlap."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.native.intrinsics import kernel
from diskreplay.sampling.window import Reach, later


class Quota:
    """The uses that a store's steps have left.

    A call *claims* uses as it chooses steps, by adding to their counts, so that its later choices
    see them. It releases them all before a connector runs, and counts them once it has succeeded.
    """

    def __init__(self, index: Index, most: int) -> None:
        self.index, self.most = index, most
        self._claims: list[tuple[Array, Reach]] = []

    def load(self) -> None:
        """Load the uses of the steps that are loaded, as those of any candidate's window are."""
        self.index.uses.load_like(self.index.steps)

    def left(self, starts: Array, reach: Reach) -> Array:
        """How many more times each of these steps, or the sequence that it starts, may be drawn."""
        turns = np.empty(len(starts), np.int64)
        self.load()
        tables = self.index.steps.data, self.index.uses.data
        _count_turns(*tables, starts, reach.members, reach.across, self.most, turns)
        return turns

    def claim(self, positions: Array) -> bool:
        """Claim a use of each of these distinct steps, if they all have one left."""
        positions = positions[positions >= 0]
        if (self.index.uses.read(positions) >= self.most).any():
            return False
        self.note(positions, Reach())
        self.index.uses.data[positions] += 1
        return True

    def note(self, starts: Array, reach: Reach) -> None:
        """Remember claims that a kernel has made."""
        self._claims.append((starts.copy(), reach))

    def release(self, keep: int = 0) -> None:
        """Give up all claims but the first `keep`."""
        while len(self._claims) > keep:
            starts, reach = self._claims.pop()
            _refund(
                self.index.steps.data, self.index.uses.data, starts, reach.members, reach.across
            )

    def __len__(self) -> int:
        return len(self._claims)


@kernel
def turns_left(steps: Array, uses: Array, at: int, members: int, across: bool, most: int) -> int:
    """The fewest uses left among a step and those after it, up to `members` in all."""
    turns = most
    for _ in range(members):
        turns = min(turns, most - uses[at])
        at = later(steps, at, across)
        if at < 0:
            break
    return turns


@kernel
def charge(steps: Array, uses: Array, at: int, members: int, across: bool, count: int) -> None:
    for _ in range(members):
        uses[at] += count
        at = later(steps, at, across)
        if at < 0:
            break


@kernel
def _count_turns(
    steps: Array, uses: Array, starts: Array, members: int, across: bool, most: int, out: Array
) -> None:
    for i in range(len(starts)):
        out[i] = turns_left(steps, uses, starts[i], members, across, most)


@kernel
def _refund(steps: Array, uses: Array, starts: Array, members: int, across: bool) -> None:
    for at in starts:
        charge(steps, uses, at, members, across, -1)
