"""A sum tree over the steps' priorities.

It is derived, never stored. Each parent is recomputed from its children, so its value depends on
the leaves alone: there is no drift, and a rebuilt tree draws exactly as the old one did.
"""

import math

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.index.records import LIVE
from diskreplay.native.intrinsics import kernel, prefetch
from diskreplay.native.maps import scratch_array

_FAN = 8  # One cache line of float64.
_LARGEST_LEAF = 1e298  # 2**31 of them still have a finite sum.
_SMALLEST_LEAF = float(np.finfo(np.float64).tiny)  # Below this, floats lose digits.
_ABOVE_ZERO = 5e-324


class PriorityTree:
    """A leaf is `(priority + eps) ** alpha` for a live step, and 0 otherwise.

    One that is too large is infinite, and one that is too small stays above 0. So the root shows
    whether any leaf is out of range.
    """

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

    def is_too_large(self, priority: float) -> bool:
        return self.alpha * math.log(max(priority + self.eps, 1.0)) > math.log(_LARGEST_LEAF)

    def require_in_range(self, priorities: Array) -> None:
        """Raise unless every step can be drawn in its true proportion."""
        if self.total == math.inf:
            leaf, fault = math.inf, f"over {_LARGEST_LEAF:g}"
            remedy = "lower it with update_priorities, or open the store with a smaller alpha"
        elif (leaf := self.least) < _SMALLEST_LEAF:
            fault = f"under {_SMALLEST_LEAF:.1e}, but not 0"
            remedy = "raise it with update_priorities, or open the store with a larger eps"
        else:
            return
        priority = priorities[np.argmax(self.leaves == leaf)] if len(priorities) else 1.0
        raise UsageError(
            f"a step's priority of {priority:g} cannot be drawn in proportion: with "
            f"alpha={self.alpha:g} and eps={self.eps:g}, (priority + eps) ** alpha is {fault}; "
            + remedy
        )

    def refresh(self, steps: Array, priorities: Array, positions: Array) -> None:
        """Recompute some leaves, and all above them. Positions of -1 are skipped."""
        tree = self._sums, self._least, self._starts
        _refresh(*tree, steps, priorities, positions, self.alpha, self.eps)

    def find(self, masses: Array) -> Array:
        """The leaf at each cumulative mass: never a zero one while the total is positive."""
        positions = np.zeros(len(masses), np.int64)
        _find(self._sums, self._starts, masses.astype(np.float64), positions)
        return positions


def relative_weights(least: float, leaves: Array, beta: float) -> Array:
    """`(least / leaves) ** beta` in float32, also where that quotient would underflow."""
    if least < _SMALLEST_LEAF * _LARGEST_LEAF and least < _SMALLEST_LEAF * leaves.max():
        return np.exp(beta * (math.log(least) - np.log(leaves))).astype(np.float32)
    return ((least / leaves) ** beta).astype(np.float32)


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
            base = (priorities[at] if len(priorities) else 1.0) + eps
            leaf = max(base**alpha, min(base, _ABOVE_ZERO)) if steps[at].flags & LIVE else 0.0
            sums[at] = leaf if leaf <= _LARGEST_LEAF else np.inf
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
