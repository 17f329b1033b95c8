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
from diskreplay.native import maps
from diskreplay.native.intrinsics import kernel, prefetch
from diskreplay.native.sparse import Sparse

LARGEST_LEAF = 1e298  # 2**31 of them still have a finite sum.
SMALLEST_LEAF = float(np.finfo(np.float64).tiny)  # Below this, floats lose digits.
# A page's sum, and its least positive leaf. It is part of the stored format.
SUMMARY = np.dtype([("sum", "<f8"), ("least", "<f8")])

# What is known of a page. The first two need `settle`: a commit has changed it, or we have.
_FOLLOWED, _CHANGED, _SUMMED, _BUILT = range(4)
_FAN = 8  # One cache line of float64.
_PAGES_AT_ONCE = 256


class SumTree:
    """Args:
    shift: log2 of the leaves in a page, a multiple of 3.
    weigh: gives the leaves at some positions, with 0 for those that hold no step.
    """

    def __init__(self, shift: int, scratch: str | None, weigh: Callable[[Array], Array]) -> None:
        self._shift, self._weigh = shift, weigh
        # A block has the leaves, the sums of each inner level, and then their least leaves.
        self._stride = (1 << shift) + 2 * sum(1 << level for level in range(3, shift, 3))
        self._memory = Sparse(scratch, 8 * self._stride)
        self._first = self._stop = 0
        self._states = np.zeros(0, np.uint8)
        self._is_settled = True
        self._allocate(0)

    @property
    def total(self) -> float:
        return float(self._sums[-1])

    @property
    def least(self) -> float:
        return float(self._least[-1]) or math.inf

    def cover(self, start: int, count: int) -> None:
        """Follow the extent of the steps. New pages count as changed by a commit."""
        first, stop = start >> self._shift, -(-count >> self._shift)
        if stop > len(self._states):
            self._allocate(stop)
        if self._first < min(first, self._stop):
            dropped = np.arange(self._first, min(first, self._stop))
            self._sums[dropped] = self._least[dropped] = 0
            self._states[dropped] = _SUMMED
            self._memory.release(self._first, first, for_good=True)
            self._raise(dropped)
        self._is_settled &= stop == self._stop
        self._first, self._stop = first, stop

    def refresh(self, positions: Array, is_ours: bool = True) -> None:
        """Recompute some leaves and all above them, or note that it is due. -1 is skipped."""
        built = np.empty(len(positions), np.int64)
        count, is_due = _sift(self._states, self._shift, positions, is_ours, built)
        self._is_settled &= not is_due
        if count:
            self._put(built[:count], self._weigh(built[:count]))

    def unbuild(self, pages: range, has_changed: bool) -> None:
        """Let go of some pages' blocks, whose steps a commit may have changed."""
        states = self._states[pages.start : pages.stop]
        states[states >= _SUMMED] = _FOLLOWED if has_changed else _SUMMED
        self._memory.release(pages.start, pages.stop)
        self._is_settled &= not has_changed

    def settle(
        self, stored: Callable[[Array], Array] | None, keep: bool, most: int | None = None
    ) -> bool:
        """Find the sums of changed pages, or of the `most` first. True once all are known.

        Args:
            stored: gives some pages' summaries as the commits have them, if they do.
            keep: keep the blocks that this builds.
        """
        if self._is_settled:
            return True
        states = self._states[self._first : self._stop]
        if stored and len(pages := self._first + np.flatnonzero(states == _FOLLOWED)):
            summaries = stored(pages)
            self._sums[pages], self._least[pages] = summaries["sum"], summaries["least"]
            self._raise(pages)
            self._states[pages] = _SUMMED
        pages = self._first + np.flatnonzero(states < _SUMMED)
        self._build(pages[:most], keep)
        self._is_settled = most is None or len(pages) <= most
        return self._is_settled

    def summaries(self) -> Array:
        """Those of the pages from the first on, as rows of two numbers."""
        pages = slice(self._first, self._stop)
        return np.stack([self._sums[pages], self._least[pages]], axis=1)

    def leaves(self, positions: Array) -> Array:
        out = np.empty(len(positions))
        while not _read(self._blocks, self._states, self._shift, self._stride, positions, out):
            self._build_at(positions >> self._shift)
        return out

    def find(self, shares: Array) -> Array:
        """The leaf at each share of the total: never a zero one while that is positive."""
        while True:
            nodes, masses = np.zeros(len(shares), np.int64), shares * self._sums[-1]
            levels = self._sums, self._starts, self._blocks, self._states
            if _find(*levels, self._shift, self._stride, masses, nodes):
                return nodes
            if not self._build_at(nodes):  # Nothing has any mass.
                return np.full(len(shares), -1)

    def position_of(self, leaf: float) -> int:
        """Where the least leaf is, or an infinite one."""
        known = (self._sums if leaf == math.inf else self._least)[self._first : self._stop]
        first = self._first + int(np.argmax(known == leaf)) << self._shift
        return first + int(np.argmax(self.leaves(np.arange(1 << self._shift) + first) == leaf))

    def _build_at(self, pages: Array) -> bool:
        pages = np.unique(pages[(pages >= self._first) & (pages < self._stop)])
        pages = pages[self._states[pages] != _BUILT]
        self._build(pages, keep=True)
        with suppress(CorruptionError):
            is_absent = self._states[self._first : self._stop] != _BUILT
            self._build(self._first + pages_ahead(is_absent, len(pages)), keep=True)
        return len(pages) > 0

    def _build(self, pages: Array, keep: bool) -> None:
        for start in range(0, len(pages), _PAGES_AT_ONCE):
            some = pages[start : start + _PAGES_AT_ONCE]
            leaves = self._weigh(
                (some[:, None] << self._shift | np.arange(1 << self._shift)).ravel()
            )
            if keep:
                self._memory.claim(some)
                self._blocks = self._memory.rows.reshape(-1).view(np.float64)
            blocks = self._blocks if keep else np.empty(self._stride)
            shape = self._shift, self._stride
            _build(self._sums, self._least, blocks, *shape, some, some * keep, leaves)
            self._raise(some)
            self._states[some] = _BUILT if keep else _SUMMED

    def _put(self, positions: Array, leaves: Array) -> None:
        levels = self._sums, self._least, self._starts, self._blocks
        _put(*levels, self._shift, self._stride, positions, leaves)

    def _raise(self, pages: Array) -> None:
        _raise(self._sums, self._least, self._starts, pages, 0)

    def _allocate(self, pages: int) -> None:
        self._memory.grow(pages)
        self._blocks = self._memory.rows.reshape(-1).view(np.float64)
        sizes = [_whole_groups(len(self._memory.rows))]
        while sizes[-1] > _FAN:
            sizes.append(_whole_groups(sizes[-1] // _FAN))
        known = slice(self._first, self._stop)
        size = 8 * (sum(sizes) + 1)
        sums, least = (maps.zero_bytes(size).view(np.float64) for _ in range(2))
        if self._stop:
            sums[known], least[known] = self._sums[known], self._least[known]
        self._starts: Array = np.cumsum([0, *sizes])
        self._sums: Array = sums
        self._least: Array = least  # Both 0 and infinity mean that there is none.
        self._states = np.pad(self._states, (0, len(self._memory.rows) - len(self._states)))
        self._raise(np.arange(self._first, self._stop))


def relative_weights(least: float, leaves: Array, beta: float) -> Array:
    """`(least / leaves) ** beta` in float32, also where that quotient would underflow."""
    if least < SMALLEST_LEAF * LARGEST_LEAF and least < SMALLEST_LEAF * leaves.max():
        return np.exp(beta * (math.log(least) - np.log(leaves))).astype(np.float32)
    return ((least / leaves) ** beta).astype(np.float32)


def _whole_groups(count: int) -> int:
    return max(math.ceil(count / _FAN), 1) * _FAN


@kernel
def _sift(
    states: Array, shift: int, positions: Array, is_ours: bool, built: Array
) -> tuple[int, bool]:
    """List the positions whose pages are built, and mark the other pages."""
    count, is_due = 0, False
    for at in positions:
        if at < 0:
            continue
        if states[at >> shift] == _BUILT:
            built[count] = at
            count += 1
        else:
            states[at >> shift] = (
                _CHANGED if is_ours or states[at >> shift] == _CHANGED else _FOLLOWED
            )
            is_due = True
    return count, is_due


@kernel
def _combine(sums: Array, first: int, least: Array, least_first: int) -> tuple[float, float]:
    total, smallest = 0.0, np.inf
    for child in range(_FAN):
        total += sums[first + child]
        smallest = min(
            smallest, least[least_first + child] if least[least_first + child] > 0 else np.inf
        )
    return total, smallest


@kernel
def _raise(sums: Array, least: Array, starts: Array, positions: Array, shift: int) -> None:
    """Recompute all that is above some pages, each given as `position >> shift`."""
    for level in range(len(starts) - 1):
        previous = -1
        for at in positions:
            parent = at >> (shift + 3 * level + 3)
            if parent != previous:
                previous, first, to = (
                    parent,
                    starts[level] + parent * _FAN,
                    starts[level + 1] + parent,
                )
                sums[to], least[to] = _combine(sums, first, least, first)


@kernel
def _put(
    sums: Array,
    least: Array,
    starts: Array,
    blocks: Array,
    shift: int,
    stride: int,
    positions: Array,
    leaves: Array,
) -> None:
    size, level, inner = 1 << shift, 0, (stride - (1 << shift)) // 2
    for at in positions:
        prefetch(blocks.ctypes.data + 8 * ((at >> shift) * stride + (at & (size - 1))))
    for i in range(len(positions)):
        blocks[(positions[i] >> shift) * stride + (positions[i] & (size - 1))] = leaves[i]
    for below in range(3, shift + 1, 3):
        previous = -1
        for at in positions:
            if at >> below != previous:
                previous, base = at >> below, (at >> shift) * stride + level
                first = base + ((previous * _FAN) & (size - 1))
                total, smallest = _combine(blocks, first, blocks, first + inner * (level > 0))
                if below == shift:
                    sums[previous], least[previous] = total, smallest
                else:
                    to = base + size + (previous & ((size >> 3) - 1))
                    blocks[to], blocks[to + inner] = total, smallest
        level, size = level + size, size >> 3
    _raise(sums, least, starts, positions, shift)


@kernel
def _build(
    sums: Array,
    least: Array,
    blocks: Array,
    shift: int,
    stride: int,
    pages: Array,
    slots: Array,
    leaves: Array,
) -> None:
    """Inner nodes follow their children in order, so the parent of node k is the k // 8th."""
    size, inner = 1 << shift, (stride - (1 << shift)) // 2
    for i in range(len(pages)):
        base = slots[i] * stride
        for leaf in range(size):
            blocks[base + leaf] = leaves[i * size + leaf]
        for node in range(inner + 1):
            first = base + node * _FAN
            total, smallest = _combine(blocks, first, blocks, first + inner * (node * _FAN >= size))
            if node == inner:
                sums[pages[i]], least[pages[i]] = total, smallest
            else:
                blocks[base + size + node], blocks[base + size + inner + node] = total, smallest


@kernel
def _read(
    blocks: Array, states: Array, shift: int, stride: int, positions: Array, out: Array
) -> bool:
    for i in range(len(positions)):
        if states[positions[i] >> shift] != _BUILT:
            return False
        out[i] = blocks[(positions[i] >> shift) * stride + (positions[i] & ((1 << shift) - 1))]
    return True


@kernel
def _descend(sums: Array, first: int, masses: Array, i: int) -> int:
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
    return child


@kernel
def _find(
    sums: Array,
    starts: Array,
    blocks: Array,
    states: Array,
    shift: int,
    stride: int,
    masses: Array,
    nodes: Array,
) -> bool:
    """Descend a level at a time for all draws, so that their cache misses overlap.

    Returns False, with `nodes` at the pages, if one of those is not built.
    """
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(masses)):
            nodes[i] = nodes[i] * _FAN + _descend(sums, starts[level] + nodes[i] * _FAN, masses, i)
    level = (stride + (1 << shift)) // 2 - _FAN
    for page in nodes:
        if page >= len(states) or states[page] != _BUILT:
            return False
        prefetch(blocks.ctypes.data + 8 * (page * stride + level))
    for above in range(0, shift, 3):
        lower = level - (_FAN * _FAN << above)
        for i in range(len(masses)):
            base, within = (nodes[i] >> above) * stride, nodes[i] & ((1 << above) - 1)
            child = _descend(blocks, base + level + within * _FAN, masses, i)
            nodes[i] = nodes[i] * _FAN + child
            if lower >= 0:
                prefetch(blocks.ctypes.data + 8 * (base + lower + (within * _FAN + child) * _FAN))
        level = lower
    return True
