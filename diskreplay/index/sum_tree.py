"""A sum tree over the steps' priorities.

It is derived, never stored. Each parent is recomputed from its children, so its value depends on
the leaves alone: there is no drift, and a rebuilt tree draws exactly as the old one did.
"""

import math

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.records import LIVE
from diskreplay.native.intrinsics import kernel, prefetch
from diskreplay.native.maps import scratch_array

_FAN = 8  # One cache line of float64.
# Leaves are capped so that 2**31 of them still have a finite sum.
_LARGEST_LEAF = 1e298


class PriorityTree:
    """A leaf is `(priority + eps) ** alpha` for a live step, and 0 otherwise."""

    def __init__(self, room: int, alpha: float, eps: float, scratch: str | None) -> None:
        self.alpha, self.eps = alpha, eps
        sizes = [_whole_groups(room)]
        while sizes[-1] > _FAN:
            sizes.append(_whole_groups(sizes[-1] // _FAN))
        self._starts = np.cumsum([0, *sizes])
        self._sums = scratch_array(scratch, (int(self._starts[-1]) + 1,), np.float64)
        # The least positive leaf under each inner node.
        self._least = scratch_array(scratch, (len(self._sums) - sizes[0],), np.float64)
        self._least[:] = np.inf
        self.leaves = self._sums[: sizes[0]]

    @property
    def total(self) -> float:
        return float(self._sums[-1])

    @property
    def least(self) -> float:
        return float(self._least[-1])

    def refresh(self, steps: Array, priorities: Array, positions: Array) -> None:
        """Recompute some leaves, and all above them. Positions of -1 are skipped."""
        tree = self._sums, self._least, self._starts
        _refresh(*tree, steps, priorities, positions, self.alpha, self.eps)

    def find(self, masses: Array) -> Array:
        """The leaf at each cumulative mass: never a zero one while the total is positive."""
        positions = np.zeros(len(masses), np.int64)
        _find(self._sums, self._starts, masses.astype(np.float64), positions)
        return positions


def _whole_groups(count: int) -> int:
    return max(math.ceil(count / _FAN), 1) * _FAN


@kernel
def _refresh(
    sums: Array,
    least: Array,
    starts: Array,
    steps: Array,
    priorities: Array,
    positions: Array,
    alpha: float,
    eps: float,
) -> None:
    for at in positions:
        prefetch(sums.ctypes.data + 8 * at)
    for at in positions:
        if at >= 0:
            live = steps[at].flags & LIVE
            priority = priorities[at] if len(priorities) else 1.0
            sums[at] = min((priority + eps) ** alpha, _LARGEST_LEAF) if live else 0.0
    inner = starts[1]
    for level in range(len(starts) - 1):
        previous = -1
        for at in positions:
            parent = at >> (3 * (level + 1))
            if parent == previous or at < 0:
                continue
            previous, first = parent, starts[level] + parent * _FAN
            total, smallest = 0.0, np.inf
            for child in range(first, first + _FAN):
                total += sums[child]
                if level:
                    smallest = min(smallest, least[child - inner])
                else:
                    smallest = min(smallest, sums[child] if sums[child] > 0 else np.inf)
            sums[starts[level + 1] + parent] = total
            least[starts[level + 1] + parent - inner] = smallest


@kernel
def _find(sums: Array, starts: Array, masses: Array, nodes: Array) -> None:
    """Descend a level at a time for all draws, so that their cache misses overlap."""
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(masses)):
            first = starts[level] + nodes[i] * _FAN
            child, passed, running = 0, 0.0, 0.0
            for k in range(_FAN - 1):
                running += sums[first + k]
                beyond = running <= masses[i]
                child += beyond
                passed = running if beyond else passed
            while child and sums[first + child] == 0:  # Rounding went past the last mass.
                child -= 1
                passed -= sums[first + child]
            masses[i] -= passed
            nodes[i] = nodes[i] * _FAN + child
            if level:
                prefetch(sums.ctypes.data + 8 * (starts[level - 1] + nodes[i] * _FAN))
