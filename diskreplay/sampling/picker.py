"""Filling one batch from candidates, under the rules that every sampler shares.

Candidates are proposed and the ineligible are rejected, which leaves the rest in their true
proportions. When too few are accepted, the eligible steps are listed and drawn from directly.
"""

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.index.records import STEP
from diskreplay.native.intrinsics import kernel, prefetch_span
from diskreplay.native.rng import fractions
from diskreplay.sampling.population import Population, Proposer
from diskreplay.sampling.quota import charge, turns_left
from diskreplay.sampling.window import Reach, is_whole

_NO_PLACES = np.zeros(0, np.int64)
_NO_USES = np.zeros(0, np.uint32)
_STEP_BYTES = STEP.itemsize
# Impatient rejection ends once fewer than one in `_HOPELESS` of at least `_TRIAL` are accepted.
_HOPELESS, _TRIAL = 32, 96


class Picker:
    """Accepts the candidates whose window is whole, and which the batch may still take.

    A step may come once without replacement, and never more often than it has uses left.
    """

    def __init__(self, population: Population, count: int, reach: Reach, replace: bool) -> None:
        self.population, self.reach, self.replace = population, reach, replace
        self.size, self._quota = population.size, population.quota
        if self.size == 0 or (not replace and count > self.size):
            raise self._shortage(count, self.size)
        self.picked = np.empty(count, np.int64)
        self.filled, self.missing = 0, count
        # An open-addressed set of the places picked, each plus 1.
        self._taken = _NO_PLACES if replace else np.zeros(2 << count.bit_length(), np.int64)
        self._earlier_claims = 0 if self._quota is None else len(self._quota)

    def offer(self, candidates: Array) -> int:
        """Take candidates in order until the batch is full. Returns how many were looked at."""
        quota, reach, room = self._quota, self.reach, self.picked[self.filled :]
        if reach.stride > 1:
            candidates = np.where(self.population.is_whole(candidates, reach), candidates, -1)
        candidates, steps = self.population.screen(candidates, reach)
        if quota is not None:
            quota.load()
        limit = (_NO_USES, 0) if quota is None else (quota.index.uses.data, quota.most)
        count, seen = _accept(steps, candidates, room, self._taken, *limit, *reach[:5])
        if quota is not None:
            quota.note(room[:count], reach)
        self.filled, self.missing = self.filled + count, self.missing - count
        return seen

    def fill_by_rejection(self, propose: Proposer, is_patient: bool = True) -> bool:
        """Try until that has cost about as much as listing the eligible steps would.

        Unless `is_patient`, a large population stops early when few candidates are accepted.
        """
        count, tried = self.missing, 0
        budget = 8 * count + self.size // 16
        if self.reach.full:  # Starts near an episode's end will fail; spares save a second round.
            count += count // 4 + 4
        while True:
            self.offer(propose(count))
            tried += count
            if not self.missing or tried >= budget:
                return not self.missing
            count = min(2 * self.missing * tried // (self.filled + 1) + 8, budget)
            if not is_patient and self.filled * _HOPELESS < tried and self.population.is_large:
                if tried >= _TRIAL:
                    return False
                count = _TRIAL - tried

    def fill_from(self, pool: Array, masses: Array) -> None:
        """Draw the rest from some eligible places, in proportion to their masses."""
        while self.missing and len(left := self.available(pool)):
            edges = np.cumsum(masses[left])
            shares = fractions(self.population.draws.generator, 2 * self.missing)
            found = np.searchsorted(edges, shares * edges[-1], "right")
            self.offer(pool[left[np.minimum(found, len(left) - 1)]])

    def available(self, pool: Array) -> Array:
        """Which of these sorted places the batch may still take. Raises if they cannot fill it,
        and gives none if it had to be filled by packing."""
        turns = np.full(len(pool), self.missing if self.replace else 1)
        if not self.replace:
            turns[np.searchsorted(pool, self.picked[: self.filled])] = 0
        if self._quota is not None:
            turns = np.minimum(turns, self._quota.left(pool, self.reach))
        if turns.sum() >= self.missing:
            return np.flatnonzero(turns > 0)
        if self._pack(pool):
            return _NO_PLACES
        raise self._shortage(len(self.picked), len(pool))

    def _pack(self, pool: Array) -> bool:
        """Sequences chosen at random can leave gaps too short for the rest. Taking them from the
        newest back fits as many as can be."""
        if self._quota is None or self.reach.members == 1:
            return False
        self._quota.release(keep=self._earlier_claims)
        self.filled, self.missing = 0, len(self.picked)
        self.offer(pool[::-1].repeat(min(self._quota.most, self.missing)))
        return not self.missing

    def _shortage(self, count: int, available: int) -> NotEnoughData:
        if self.size == 0:
            return NotEnoughData("there are no steps to draw from")
        if available == 0:
            need = f"{self.reach.ahead + 1} consecutive steps" if self.reach.full else "its window"
            hint = "; pad=True allows shorter sequences" if self.reach.full else ""
            at = f" at stride={self.reach.stride}" if self.reach.stride > 1 else ""
            return NotEnoughData(f"none of the {self.size} steps has {need} intact{at}{hint}")
        if self._quota is None or not self.replace:
            asked = f"{count} steps without replacement"
        elif self.reach.members == 1:
            asked = f"{count} steps within max_uses={self._quota.most}"
        else:
            asked, available = f"{count} sequences within max_uses={self._quota.most}", self.filled
        return NotEnoughData(f"cannot draw {asked}: only {available} are eligible")


@kernel
def _is_new(taken: Array, at: int) -> bool:
    """Add a place to the set, and say whether it was absent."""
    slot = (at * 40503) & (len(taken) - 1)
    while taken[slot] != 0 and taken[slot] != at + 1:
        slot = (slot + 1) & (len(taken) - 1)
    is_new, taken[slot] = taken[slot] == 0, at + 1
    return is_new


@kernel
def _accept(
    steps: Array,
    candidates: Array,
    room: Array,
    taken: Array,
    uses: Array,
    max_uses: int,
    back: int,
    ahead: int,
    full: bool,
    across: bool,
    members: int,
) -> tuple[int, int]:
    """Put fit candidates in `room`. Returns how many, and how many were looked at."""
    for i in range(min(len(candidates), len(room)) if len(steps) else 0):
        # A stream's next steps often lie right behind it.
        prefetch_span(steps.ctypes.data + candidates[i] * _STEP_BYTES, (ahead + 1) * _STEP_BYTES)
    count = 0
    for i in range(len(candidates)):
        if count == len(room):
            return count, i
        at = candidates[i]
        if at < 0 or (len(steps) and not is_whole(steps, at, back, ahead, full, across)):
            continue
        if max_uses and turns_left(steps, uses, at, members, across, max_uses) <= 0:
            continue
        if len(taken) == 0 or _is_new(taken, at):
            if max_uses:
                charge(steps, uses, at, members, across, 1)
            room[count] = at
            count += 1
    return count, len(candidates)
