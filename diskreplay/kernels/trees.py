"""Priorities, and the arithmetic of the tree that index/sum_tree.py lays out."""

from typing import Any

import cython
from cython import cast, cfunc
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import (
    Bytes,
    Floats,
    Ints,
    i64,
)
from cython.cimports.libc.math import INFINITY, exp, log, pow

cnp.import_array()

LARGEST_LEAF = 1e298  # 2**31 of them still have a finite sum.
SMALLEST_LEAF = 2.2250738585072014e-308  # Below this, floats lose digits.
# What is known of a page. The first two need settling: a commit has changed it, or we have.
FOLLOWED, CHANGED, SUMMED, BUILT = range(4)

_LARGEST = cython.declare(cython.double, LARGEST_LEAF)
_SMALLEST = cython.declare(cython.double, SMALLEST_LEAF)
_FOLLOWED = cython.declare(i64, FOLLOWED)
_CHANGED = cython.declare(i64, CHANGED)
_BUILT = cython.declare(i64, BUILT)


def are_plain_priorities(ids: Any, values: Any) -> cython.bint:
    """Whether `update_priorities` may take these as they are."""
    if type(ids) is not cnp.ndarray or type(values) is not cnp.ndarray or ids.shape != values.shape:
        return False
    if not (ids.dtype.isnative and ids.dtype.char == "l" and values.dtype.char in "fd"):
        return False
    values = _as_floats(values)
    given = n.floats(values)
    for i in range(n.size_of(values)):
        if not 0 <= given[i] < INFINITY:
            return False
    return True


@cfunc
def _as_floats(values: Any) -> cnp.ndarray:
    return cnp.PyArray_FROM_OTF(values, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_CARRAY_RO)


def set_priorities(table: Any, positions: cnp.ndarray, values: Any) -> Any:
    """Set those that are not -1, in order. Returns how many were not, and the highest."""
    values = _as_floats(values)
    view, at, given = n.view_of(table), n.ints(positions), n.floats(values)
    count, highest = 0, 0.0
    for i in range(n.size_of(positions)):
        n.prefetch(view.data + 8 * at[i])
    for i in range(n.size_of(positions)):
        if at[i] >= 0:
            cast(Floats, n.record_at(view, at[i]))[0] = given[i]
            n.mark(view, at[i])
            count, highest = count + 1, max(highest, given[i])
    return count, highest


def weigh(table: Any, priorities: Any, alpha: float, eps: float, positions: Any) -> Any:
    """The masses at some positions, with 0 where there is no live step."""
    positions = n.as_ints(positions)
    result = n.new_like(positions, cnp.NPY_FLOAT64)
    steps, at, out = n.view_of(table), n.ints(positions), n.floats(result)
    stored, are_set = n.view_of(priorities or table), priorities is not None
    last, mass = -1.0, 0.0
    for i in range(n.size_of(positions)):
        out[i] = 0
        if at[i] < steps.count and n.step_at(steps, at[i]).flags & n.LIVE:
            base = (cast(Floats, n.record_at(stored, at[i]))[0] if are_set else 1.0) + eps
            if base != last:
                last, mass = base, max(pow(base, alpha), min(base, 5e-324))
            out[i] = mass if mass <= _LARGEST else INFINITY
    return result


def relative_weights(least: float, leaves: cnp.ndarray, beta: float) -> Any:
    """`(least / leaves) ** beta` in float32, also where that quotient would underflow."""
    result = n.new_like(leaves, cnp.NPY_FLOAT32)
    leaf, out = n.floats(leaves), cast(cython.p_float, n.bytes_of(result))
    for i in range(n.size_of(leaves)):
        if least / leaf[i] >= _SMALLEST:
            out[i] = pow(least / leaf[i], beta)
        else:
            out[i] = exp(beta * (log(least) - log(leaf[i])))
    return result


@cfunc
@cython.exceptval(check=False)
def _combine(sums: Floats, least: Floats, total: Floats, smallest: Floats) -> cython.void:
    """Recompute a node from its eight children."""
    added, lowest = 0.0, INFINITY
    for child in range(8):
        added += sums[child]
        lowest = min(lowest, least[child] if least[child] > 0 else INFINITY)
    total[0], smallest[0] = added, lowest


@cfunc
def _descend(sums: Floats, mass: Floats) -> i64:
    """The child in which a mass falls. What is left of the mass stays in its place."""
    child: i64 = 0
    passed = cython.declare(cython.double[8])
    passed[0] = 0
    for k in range(7):
        passed[k + 1] = passed[k] + sums[k]
        child += passed[k + 1] <= mass[0]
    before = passed[child]
    while child and sums[child] == 0:  # Rounding went past the last mass.
        child -= 1
        before -= sums[child]
    mass[0] -= before
    return child


@cython.cclass
class Nodes:
    """The arrays of a `SumTree`, whose `build_at` builds the blocks that these find missing."""

    _arrays: tuple[Any, ...]
    _sums: Floats
    _least: Floats
    _starts: Ints
    _blocks: Floats
    _page_states: Bytes
    _levels: i64
    _base: i64
    _pages: i64
    _bits: i64
    _size: i64
    _inner: i64
    _stride: i64
    is_settled = cython.declare(cython.bint, visibility="public")

    def point_at(
        self, shift: i64, base: i64, sums: Any, least: Any, starts: Any, blocks: Any, states: Any
    ) -> None:
        """The arrays begin with page `base`. `starts` says where each level's node 0 would be."""
        self._base, self._levels, self._pages = base, len(starts) - 1, base + len(states)
        self._bits, self._size, self._inner = shift, 1 << shift, ((1 << shift) - 8) // 7
        self._stride = self._size + 2 * self._inner
        self._sums, self._least = n.floats(sums) - base, n.floats(least) - base
        self._blocks = cast(Floats, n.bytes_of(blocks)) - base * self._stride
        self._starts, self._page_states = n.ints(starts), n.bytes_of(states) - base
        self._arrays = sums, least, starts, blocks, states

    @property
    def total(self) -> float:
        return self._sums[self._starts[self._levels]]

    @property
    def least(self) -> float:
        return self._least[self._starts[self._levels]] or INFINITY

    def sift(self, positions: Any, is_ours: cython.bint) -> Any:
        """Those of some changed positions whose pages are built. The other pages become due."""
        positions = n.as_ints(positions)
        result = n.new_array(n.size_of(positions), cnp.NPY_INT64)
        out, count = n.ints(result), 0
        for at in n.ints(positions)[: n.size_of(positions)]:
            if at >> self._bits >= self._base:
                n.require(at >> self._bits < self._pages)
                state = self._page_states + (at >> self._bits)
                if state[0] == _BUILT:
                    out[count], count = at, count + 1
                else:
                    state[0] = _CHANGED if is_ours or state[0] == _CHANGED else _FOLLOWED
                    self.is_settled = False
        return result[:count]

    def put(self, positions: cnp.ndarray, leaves: cnp.ndarray) -> None:
        """Set some leaves of built pages, and recompute all that is above them."""
        at, leaf, count = n.ints(positions), n.floats(leaves), n.size_of(positions)
        for i in range(count):
            n.prefetch(self._leaf(at[i]))
        for i in range(count):
            self._leaf(at[i])[0] = leaf[i]
        level: i64 = 0
        for third in range(1, self._bits // 3 + 1):
            below, size = 3 * third, self._size >> 3 * (third - 1)
            for i in range(count):
                node = at[i] >> below
                if i and node == at[i - 1] >> below:
                    continue
                base = self._blocks + (at[i] >> self._bits) * self._stride + level
                first, to = base + (node * 8 & (size - 1)), base + size + (node & (size // 8 - 1))
                least: Floats = first + (self._inner if level else 0)
                if below == self._bits:
                    _combine(first, least, self._sums + node, self._least + node)
                else:
                    _combine(first, least, to, to + self._inner)
            level += size
        self.raise_from(positions, self._bits)

    def raise_from(self, positions: cnp.ndarray, shift: i64) -> None:
        """Recompute all that is above some pages, each given as `position >> shift`."""
        at, count, starts = n.ints(positions), n.size_of(positions), self._starts
        for level in range(self._levels):
            lowest: i64 = self._base >> 3 * level + 3
            width: i64 = (self._pages - 1 >> 3 * level + 3) - lowest + 1
            below: i64 = shift + 3 * level + 3
            for i in range(min(count, width)):  # Near the root, doing every node is less work.
                parent: i64 = lowest + i if count >= width else at[i] >> below
                if count >= width or not i or parent != at[i - 1] >> below:
                    first, to = starts[level] + parent * 8, starts[level + 1] + parent
                    _combine(
                        self._sums + first, self._least + first, self._sums + to, self._least + to
                    )

    def build(self, pages: cnp.ndarray, leaves: cnp.ndarray, scratch: Any) -> None:
        """Sum some pages, in their own blocks or else in a `scratch` one.

        Inner nodes follow their children in order, so the parent of node k is the k // 8th.
        """
        page, leaf, size, inner = n.ints(pages), n.floats(leaves), self._size, self._inner
        for i in range(n.size_of(pages)):
            block = self._blocks + page[i] * self._stride if scratch is None else n.floats(scratch)
            for at in range(size):
                block[at] = leaf[i * size + at]
            for node in range(inner + 1):
                first, to = block + node * 8, block + size + node
                least: Floats = first + (inner if node * 8 >= size else 0)
                if node == inner:
                    _combine(first, least, self._sums + page[i], self._least + page[i])
                else:
                    _combine(first, least, to, to + inner)
        self.raise_from(pages, 0)

    def leaves(self, positions: Any) -> Any:
        positions = n.as_ints(positions)
        result = n.new_like(positions, cnp.NPY_FLOAT64)
        at, count = n.ints(positions), n.size_of(positions)
        for i in range(count):
            if self._page_states[max(at[i] >> self._bits, self._base)] != _BUILT:
                cast(object, self).build_at(positions >> self._bits)
                break
        out = n.floats(result)
        for i in range(count):
            out[i] = self._leaf(at[i])[0] if at[i] >> self._bits >= self._base else 0
        return result

    def find(self, shares: cnp.ndarray) -> Any:
        """The leaf at each share of the total: never a zero one while that is positive.

        All draws descend a level at a time, so that their cache misses overlap.
        """
        result, left = n.new_like(shares, cnp.NPY_INT64), n.new_like(shares, cnp.NPY_FLOAT64)
        nodes, masses, count = n.ints(result), n.floats(left), n.size_of(shares)
        while not self._find_pages(n.floats(shares), masses, nodes, count):
            if not cast(object, self).build_at(result):  # Nothing has any mass.
                result.fill(-1)
                return result
        level = self._size + self._inner - 8
        for third in range(self._bits // 3):
            above: i64 = 3 * third
            for i in range(count):
                n.prefetch(self._children(nodes[i], above, level))
            for i in range(count):
                nodes[i] = nodes[i] * 8 + _descend(
                    self._children(nodes[i], above, level), masses + i
                )
            level -= 64 << above
        return result

    @cfunc
    def _find_pages(self, shares: Floats, masses: Floats, nodes: Ints, count: i64) -> cython.bint:
        for i in range(count):
            nodes[i], masses[i] = 0, shares[i] * self._sums[self._starts[self._levels]]
        for level in range(self._levels - 1, -1, -1):
            sums = self._sums + self._starts[level]
            lowest: i64 = self._base >> 3 * level  # Only a tree with no mass leads below it.
            for i in range(count):
                nodes[i] = max(nodes[i] * 8 + _descend(sums + nodes[i] * 8, masses + i), lowest)
        for i in range(count):
            if nodes[i] >= self._pages or self._page_states[nodes[i]] != _BUILT:
                return False
        return True

    @cfunc
    def _children(self, node: i64, above: i64, level: i64) -> Floats:
        return (
            self._blocks + (node >> above) * self._stride + level + (node & ((1 << above) - 1)) * 8
        )

    @cfunc
    def _leaf(self, at: i64) -> Floats:
        return self._blocks + (at >> self._bits) * self._stride + (at & (self._size - 1))
