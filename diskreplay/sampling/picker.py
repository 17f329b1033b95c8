"""Filling one batch from candidates, under the rules that every sampler shares.

Candidates are proposed and the ineligible are rejected, which leaves the rest in their true
proportions. When too few are accepted, the eligible steps are listed and drawn from directly.
"""

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.kernels.choosing import Filling
from diskreplay.kernels.rng import fractions

_NO_PLACES = np.zeros(0, np.int64)


class Picker(Filling):
    """Accepts the candidates whose window is whole, and which the batch may still take.

    A step may come once without replacement, and never more often than it has uses left.
    """

    # Impatient rejection ends once fewer than one in `HOPELESS` of at least `TRIAL` are accepted.
    HOPELESS, TRIAL = 32, 96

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
        if self.quota is not None:
            turns = np.minimum(turns, self.quota.left(pool, self.reach))
        if turns.sum() >= self.missing:
            return np.flatnonzero(turns > 0)
        if self._pack(pool):
            return _NO_PLACES
        raise self.shortage(len(self.picked), len(pool))

    def _pack(self, pool: Array) -> bool:
        """Sequences chosen at random can leave gaps too short for the rest. Taking them from the
        newest back fits as many as can be."""
        if self.quota is None or self.reach.members == 1:
            return False
        self.quota.release(keep=self.earlier_claims)
        self.filled = 0
        self.offer(pool[::-1].repeat(min(self.quota.most, self.missing)))
        return not self.missing

    def shortage(self, count: int, available: int) -> NotEnoughData:
        if self.size == 0:
            return NotEnoughData("there are no steps to draw from")
        if available == 0:
            need = f"{self.reach.ahead + 1} consecutive steps" if self.reach.full else "its window"
            hint = "; pad=True allows shorter sequences" if self.reach.full else ""
            at = f" at stride={self.reach.stride}" if self.reach.stride > 1 else ""
            return NotEnoughData(f"none of the {self.size} steps has {need} intact{at}{hint}")
        if self.quota is None or not self.replace:
            asked = f"{count} steps without replacement"
        elif self.reach.members == 1:
            asked = f"{count} steps within max_uses={self.quota.most}"
        else:
            asked, available = f"{count} sequences within max_uses={self.quota.most}", self.filled
        return NotEnoughData(f"cannot draw {asked}: only {available} are eligible")
