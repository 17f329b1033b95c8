"""Filling one batch from candidates, under the rules that every sampler shares."""

from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.index.index import Index
from diskreplay.index.records import STEP
from diskreplay.native.intrinsics import kernel, prefetch_span
from diskreplay.sampling import ranks
from diskreplay.sampling.reach import Reach, is_whole, whole
from diskreplay.sampling.scope import Scope

_NO_TALLY = np.zeros((0, 2), np.int64)
_STEP_BYTES = STEP.itemsize


class Picker:
    """Accepts the candidates whose window is whole, and which the batch may still take.

    A step may come once without replacement, and never more often than it has uses left.
    """

    def __init__(
        self, index: Index, scope: Scope, count: int, reach: Reach, replace: bool, max_uses: int
    ) -> None:
        self.index, self.scope, self.reach = index, scope, reach
        self.replace, self.max_uses = replace, max_uses
        self.is_limited = max_uses > 0 or not replace
        if scope.size == 0 or (not replace and count > scope.size):
            raise self._shortage(count, scope.size)
        self.picked = np.empty(count, np.int64)
        self.filled = 0
        # An open-addressed table of (position + 1, times picked).
        slots = 2 << count.bit_length()
        self._tally = np.zeros((slots, 2), np.int64) if self.is_limited else _NO_TALLY

    @property
    def missing(self) -> int:
        return len(self.picked) - self.filled

    def offer(self, candidates: Array) -> int:
        """Take candidates in order until the batch is full. Returns how many were looked at."""
        tables = self.index.steps.data, self.index.uses.data, self._tally
        limits = *self.reach, self.replace, self.max_uses
        self.filled, seen = _accept(*tables, candidates, self.picked, self.filled, *limits)
        return seen

    def eligible(self) -> Array:
        positions = self.scope.positions(self.index)
        return positions[whole(self.index, positions, self.reach)]

    def places(self, ids: Array) -> Array:
        """Each id as a candidate: its position, or -1 if it is gone or out of scope."""
        positions = self.index.find(ids)
        return np.where(self.scope.holds(positions), positions, -1)

    def ceiling(self) -> Any:
        """What tells the steps that exist now from later ones."""
        return self.index.next_id

    def ranked(self, key: int, ceiling: Any, start: int, stop: int) -> Array:
        return ranks.ranked(self.index, self.scope, key, ceiling, start, stop)

    def turns_left(self, positions: Array) -> Array:
        """How many more times the batch may take each of these sorted positions."""
        turns = np.full(len(positions), len(self.picked) if self.replace else 1)
        if self.max_uses:
            turns = np.minimum(turns, self.max_uses - self.index.uses.data[positions].astype("i8"))
        if self.is_limited:
            np.subtract.at(turns, np.searchsorted(positions, self.picked[: self.filled]), 1)
        return turns

    def require(self, pool: Array) -> None:
        """Raise unless the batch can be filled from these sorted positions."""
        if self.turns_left(pool).sum() < self.missing:
            raise self._shortage(len(self.picked), len(pool))

    def _shortage(self, count: int, available: int) -> NotEnoughData:
        if self.scope.size == 0:
            return NotEnoughData("there are no steps to draw from")
        if available == 0:
            need = f"{self.reach.ahead + 1} consecutive steps" if self.reach.full else "its window"
            hint = "; pad=True allows shorter sequences" if self.reach.full else ""
            return NotEnoughData(f"none of the {self.scope.size} steps has {need} intact{hint}")
        rule = f"within max_uses={self.max_uses}" if self.replace else "without replacement"
        return NotEnoughData(f"cannot draw {count} steps {rule}: only {available} are eligible")


@kernel
def _take_turn(tally: Array, at: int, turns: int) -> bool:
    slot = (at * 40503) & (len(tally) - 1)
    while tally[slot, 0] != 0 and tally[slot, 0] != at + 1:
        slot = (slot + 1) & (len(tally) - 1)
    if tally[slot, 1] >= turns:
        return False
    tally[slot, 0] = at + 1
    tally[slot, 1] += 1
    return True


@kernel
def _accept(
    steps: Array,
    uses: Array,
    tally: Array,
    candidates: Array,
    picked: Array,
    filled: int,
    back: int,
    ahead: int,
    full: bool,
    across: bool,
    replace: bool,
    max_uses: int,
) -> tuple[int, int]:
    for i in range(min(len(candidates), len(picked) - filled)):
        # A stream's next steps often lie right behind it.
        prefetch_span(steps.ctypes.data + candidates[i] * _STEP_BYTES, (ahead + 1) * _STEP_BYTES)
        prefetch_span(uses.ctypes.data + candidates[i] * 4, (ahead + 1) * 4)
    for i in range(len(candidates)):
        if filled == len(picked):
            return filled, i
        at = candidates[i]
        if at < 0 or not is_whole(steps, at, back, ahead, full, across):
            continue
        turns = len(picked) if replace else 1
        if max_uses:
            turns = min(turns, max_uses - uses[at])
        if len(tally) == 0 or _take_turn(tally, at, turns):
            picked[filled] = at
            filled += 1
    return filled, len(candidates)


@kernel
def count_uses(uses: Array, dirty: Array, positions: Array) -> int:
    """Add a use to each real position, and say how many there were."""
    count = 0
    for at in positions:
        if at >= 0:
            uses[at] += uses[at] < 0xFFFFFFFF
            dirty[at] = 1
            count += 1
    return count
