"""A sum tree over a mass for each step.

Each parent is recomputed from its children, so its value depends on the leaves alone: there is no
drift, and a rebuilt tree draws exactly as the old one did. The levels within a page of steps are
its *block*, which is built only once a draw reaches it. Until then the page's sum is enough.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import CorruptionError
from diskreplay.index.table import pages_ahead
from diskreplay.kernels.trees import BUILT, FOLLOWED, SUMMED, Nodes
from diskreplay.native import maps
from diskreplay.native.sparse import Scratch, Sparse, slid

# A page's sum, and its least positive leaf. It is part of the stored format.
SUMMARY = np.dtype([("sum", "<f8"), ("least", "<f8")])

_FAN = 8  # One cache line of float64.
_PAGES_AT_ONCE = 256


class SumTree(Nodes):
    """Args:
    shift: log2 of the leaves in a page, a multiple of 3.
    weigh: gives the leaves at some positions, with 0 for those that hold no step.
    """

    def __init__(
        self, shift: int, scratch: Scratch | None, weigh: Callable[[Array], Array]
    ) -> None:
        self._shift, self._weigh = shift, weigh
        # A block has the leaves, the sums of each inner level, and then their least leaves.
        self._stride = (1 << shift) + 2 * sum(1 << level for level in range(3, shift, 3))
        self._memory = Sparse(scratch or Scratch(), 8 * self._stride)
        self._first = self._stop = 0
        # These begin with the first page of `_memory`. Sums of sums follow those of the pages.
        self._states = np.zeros(0, np.uint8)
        self._sums = self._least = np.zeros(0)  # A least leaf of 0 or infinity means none.
        self.is_settled = True
        self._slide(0, 1)

    def cover(self, start: int, count: int) -> None:
        """Follow the extent of the steps. New pages count as changed by a commit."""
        first, stop = start >> self._shift, -(-count >> self._shift)
        if self._first < min(first, self._stop):
            dropped = self._part(self._first, min(first, self._stop))
            self._sums[dropped] = self._least[dropped] = 0
            self._states[dropped] = SUMMED
            self._memory.release(self._first, first, for_good=True)
            self.raise_from(np.arange(self._first, min(first, self._stop)), 0)
        if stop > self._memory.base + len(self._states):
            self._slide(first, stop)
        self.is_settled &= stop == self._stop
        self._first, self._stop = first, stop

    def refresh(self, positions: Array, is_ours: bool = True) -> None:
        """Recompute some leaves and all above them, or note that it is due. -1 is skipped."""
        if len(built := self.sift(positions, is_ours)):
            self.put(built, self._weigh(built))

    def unbuild(self, pages: range, has_changed: bool) -> None:
        """Let go of some pages' blocks, whose steps a commit may have changed."""
        states = self._states[self._part(pages.start, pages.stop)]
        states[states >= SUMMED] = FOLLOWED if has_changed else SUMMED
        self._memory.release(pages.start, pages.stop)
        self.is_settled &= not has_changed

    def settle(
        self, stored: Callable[[Array], Array] | None, keep: bool, most: int | None = None
    ) -> bool:
        """Find the sums of changed pages, or of the `most` first. True once all are known.

        Args:
            stored: gives some pages' summaries as the commits have them, if they do.
            keep: keep the blocks that this builds.
        """
        if self.is_settled:
            return True
        states = self._states[self._part(self._first, self._stop)]
        if stored and len(pages := self._first + np.flatnonzero(states == FOLLOWED)):
            summaries, at = stored(pages), pages - self._memory.base
            self._sums[at], self._least[at] = summaries["sum"], summaries["least"]
            self.raise_from(pages, 0)
            self._states[at] = SUMMED
        pages = self._first + np.flatnonzero(states < SUMMED)
        self._build(pages[:most], keep)
        self.is_settled = most is None or len(pages) <= most
        return self.is_settled

    def summaries(self) -> Array:
        """Those of the pages from the first on, as rows of two numbers."""
        pages = self._part(self._first, self._stop)
        return np.stack([self._sums[pages], self._least[pages]], axis=1)

    def position_of(self, leaf: float) -> int:
        """Where the least leaf is, or an infinite one."""
        known = (self._sums if leaf == math.inf else self._least)[
            self._part(self._first, self._stop)
        ]
        first = self._first + int(np.argmax(known == leaf)) << self._shift
        return first + int(np.argmax(self.leaves(np.arange(1 << self._shift) + first) == leaf))

    def build_at(self, pages: Array) -> bool:
        """Build the blocks of some pages that a draw has reached. False if all were built."""
        pages = np.unique(pages[(pages >= self._first) & (pages < self._stop)])
        pages = pages[self._states[pages - self._memory.base] != BUILT]
        self._build(pages, keep=True)
        with suppress(CorruptionError):
            is_absent = self._states[self._part(self._first, self._stop)] != BUILT
            self._build(self._first + pages_ahead(is_absent, len(pages)), keep=True)
        return len(pages) > 0

    def _build(self, pages: Array, keep: bool) -> None:
        for start in range(0, len(pages), _PAGES_AT_ONCE):
            some = pages[start : start + _PAGES_AT_ONCE]
            leaves = self._weigh(
                (some[:, None] << self._shift | np.arange(1 << self._shift)).ravel()
            )
            if keep:
                self._claim(some)
            self.build(some, leaves, None if keep else np.empty(self._stride))
            self._states[some - self._memory.base] = BUILT if keep else SUMMED

    def _part(self, first: int, stop: int) -> slice:
        return slice(max(first - self._memory.base, 0), max(stop - self._memory.base, 0))

    def _claim(self, pages: Array) -> None:
        try:
            self._memory.claim(pages)
        finally:
            self._point_at_arrays()

    def _point_at_arrays(self) -> None:
        arrays = self._sums, self._least, self._starts, self._memory.rows, self._states
        self.point_at(self._shift, self._memory.base, *arrays)

    def _slide(self, first: int, stop: int) -> None:
        """Have the pages up to `stop`, and give up those before `first`."""
        span, known = self._memory.span_for(first, stop), range(first, max(self._stop, first))
        starts, size = _levels_over(span)
        sums, least = (maps.zero_array((size,), np.float64)[span.start % _FAN :] for _ in range(2))
        old, new = (
            self._part(known.start, known.stop),
            slice(first - span.start, known.stop - span.start),
        )
        sums[new], least[new] = self._sums[old], self._least[old]
        states = slid(self._states, span.start - self._memory.base, len(span))
        self._memory.slide(span)
        self._starts, self._sums, self._least, self._states = starts, sums, least, states
        self._point_at_arrays()
        self.raise_from(np.arange(known.start, known.stop), 0)


def _levels_over(pages: range) -> tuple[Array, int]:
    """Where each level's node 0 would lie, counted from page 0's, and how many nodes there are.

    A level has only the groups of nodes that are above these pages.
    """
    first, last, origins, size = pages.start, pages.stop - 1, [], 0
    while True:
        origins.append(size - first // _FAN * _FAN)
        size += (last // _FAN - first // _FAN + 1) * _FAN
        if not last and len(origins) > 1:
            return np.array(origins) - origins[0], size
        first, last = first // _FAN, last // _FAN
