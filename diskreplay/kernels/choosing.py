"""Choosing steps: testing windows, filling a batch by rejection, ranks and groups."""

from typing import Any

import cython
from cython import cast, cfunc
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import (
    Ints,
    Reach,
    Span,
    View,
    i64,
    u64,
)

cnp.import_array()

_NOT_LOADED = cython.declare(i64, -1)


@cfunc
def _reach_of(reach: Any) -> Reach:
    return Reach(reach[0], reach[1], reach[2], reach[3], reach[4])


@cfunc
def _is_whole(steps: View, start: i64, reach: Reach) -> i64:
    """1 if a step is live and its window has lost nothing, 0 if not, or `_NOT_LOADED`."""
    if n.lacks(steps, start):
        return _NOT_LOADED
    if not n.step_at(steps, start).flags & n.LIVE:
        return 0
    at = start
    for _ in range(reach.back):
        at = n.earlier(steps, at)
        if at < 0:
            break
        if n.lacks(steps, at):
            return _NOT_LOADED
    if at == n.LOST:
        return 0
    at = start
    for _ in range(reach.ahead):
        at = n.later(steps, at, reach.across)
        if at < 0:
            return at == n.EDGE and not reach.full
        if n.lacks(steps, at):
            return _NOT_LOADED
    return 1


def are_whole(table: Any, positions: Any, reach: Any) -> Any:
    positions = n.as_ints(positions)
    result = n.new_like(positions, cnp.NPY_BOOL)
    steps, at, out, window = (
        n.view_of(table),
        n.ints(positions),
        n.bytes_of(result),
        _reach_of(reach),
    )
    for i in range(n.size_of(positions)):
        out[i] = at[i] >= 0 and _is_whole(steps, at[i], window) > 0
    return result


def all_are_whole(index: Any, positions: cnp.ndarray, reach: Any) -> cython.bint:
    """Their records, and their counts of uses, are fetched into the CPU's cache together."""
    steps, uses, window = n.view_of(index.steps), n.view_of(index.uses), _reach_of(reach)
    given, count = n.ints(positions), n.size_of(positions)
    for at in given[: min(count, 4096)]:
        n.prefetch_span(steps.data + at * steps.record_bytes, steps.record_bytes)
        n.prefetch(uses.data + 4 * at)
        n.prefetch(uses.marks + ((at - uses.marks_base) >> 3))
    for at in given[:count]:
        if _is_whole(steps, at, window) <= 0:
            return False
    return True


def reached_from(table: Any, changed: Any, length: i64, forward: cython.bint, stop: i64) -> Any:
    """The other steps that lie along the links from some sorted ones."""
    steps, starts, size = n.view_of(table), n.ints(changed), n.size_of(changed)
    result = n.new_array(0, cnp.NPY_INT64)
    for is_filling in range(2):
        out, count = n.ints(result), 0
        for at in starts[:size]:
            for _ in range(length):
                step = n.step_at(steps, at)
                if step.flags & (n.LIVE | stop) != n.LIVE:
                    break
                at = step.after if forward else step.before
                if at < 0 or _is_among(starts, size, at):  # That one has a walk of its own.
                    break
                if is_filling:
                    out[count] = at
                count += 1
        result = result if is_filling else n.new_array(count, cnp.NPY_INT64)
    return result


@cfunc
def _is_among(known: Ints, size: i64, wanted: i64) -> cython.bint:
    lo: i64 = 0
    hi: i64 = size - 1
    while lo < hi and known[0] <= wanted:
        middle: i64 = (lo + hi) >> 1
        lo, hi = (middle + 1, hi) if known[middle] < wanted else (lo, middle)
    return known[lo] == wanted


# Uses


@cfunc
def _turns_left(steps: View, uses: View, at: i64, reach: Reach, most: i64) -> i64:
    """The fewest uses left among a step and the others of its sequence."""
    turns = most
    for member in range(reach.members):
        turns = min(turns, most - n.count_at(uses, at)[0])
        at = n.later(steps, at, reach.across) if member + 1 < reach.members else -1
        if at < 0:
            break
    return turns


@cfunc
@cython.exceptval(check=False)
def _charge(steps: View, uses: View, at: i64, reach: Reach, count: i64) -> cython.void:
    for member in range(reach.members):
        n.count_at(uses, at)[0] += count
        at = n.later(steps, at, reach.across) if member + 1 < reach.members else -1
        if at < 0:
            break


def turns_left(index: Any, starts: Any, reach: Any, most: i64) -> Any:
    starts = n.as_ints(starts)
    result = n.new_like(starts, cnp.NPY_INT64)
    steps, uses, window = n.view_of(index.steps), n.view_of(index.uses), _reach_of(reach)
    at, out = n.ints(starts), n.ints(result)
    for i in range(n.size_of(starts)):
        out[i] = _turns_left(steps, uses, at[i], window, most)
    return result


def charge(index: Any, starts: cnp.ndarray, reach: Any, count: i64) -> None:
    steps, uses, window = n.view_of(index.steps), n.view_of(index.uses), _reach_of(reach)
    for at in n.ints(starts)[: n.size_of(starts)]:
        _charge(steps, uses, at, window, count)


@cython.cclass
class Filling:
    """The part of a `Picker` that every draw runs.

    It tests candidates in the population's `index`. Where there is none, or a stride must be
    counted, it has the population test them.
    """

    population = cython.declare(object, visibility="readonly")
    reach = cython.declare(object, visibility="readonly")
    quota = cython.declare(object, visibility="readonly")
    picked = cython.declare(cnp.ndarray, visibility="readonly")
    replace = cython.declare(cython.bint, visibility="readonly")
    size = cython.declare(i64, visibility="readonly")
    earlier_claims = cython.declare(i64, visibility="readonly")
    filled = cython.declare(i64, visibility="public")
    _taken: cnp.ndarray  # An open-addressed set of the places picked, each plus 1.
    _window: Reach

    def __init__(self, population: Any, count: i64, reach: Any, replace: cython.bint) -> None:
        self.population, self.reach, self.replace = population, reach, replace
        self.size, self.quota, self._window = population.size, population.quota, _reach_of(reach)
        if self.size == 0 or (not replace and count > self.size):
            raise cast(object, self).shortage(count, self.size)
        self.picked = n.new_array(count, cnp.NPY_INT64)
        self.earlier_claims = 0 if self.quota is None else len(self.quota)
        if not replace:
            self._taken = n.new_array(2 << int(count).bit_length(), cnp.NPY_INT64)
            self._taken.fill(0)

    @property
    def missing(self) -> i64:
        return n.size_of(self.picked) - self.filled

    def fill_by_rejection(self, propose: Any, is_patient: cython.bint = True) -> cython.bint:
        """Try until that has cost about as much as listing the eligible steps would.

        Unless `is_patient`, a large population stops early when few candidates are accepted.
        """
        picker, total = cast(object, self), n.size_of(self.picked)
        count = total - self.filled
        budget, tried = 8 * count + self.size // 16, 0
        if self._window.full:  # Starts near an episode's end will fail; spares save a round.
            count += count // 4 + 4
        while True:
            self.offer(propose(count))
            tried += count
            if self.filled == total or tried >= budget:
                return self.filled == total
            count = min(2 * (total - self.filled) * tried // (self.filled + 1) + 8, budget)
            if (
                not is_patient
                and self.filled * picker.HOPELESS < tried
                and self.population.is_large
            ):
                if tried >= picker.TRIAL:
                    return False
                count = picker.TRIAL - tried

    def offer(self, candidates: Any) -> i64:
        """Take candidates in order until the batch is full. Returns how many were looked at."""
        index, reach, before = self.population.index, self.reach, self.filled
        candidates = n.as_ints(candidates)
        if index is None or reach[5] > 1:
            candidates = candidates | self.population.is_whole(candidates, reach) - 1
        seen = 0 if self.quota is not None else self._accept(index, candidates, 0)
        if seen < n.size_of(candidates) and self.filled < n.size_of(self.picked):
            index.load_around(candidates[seen:], reach[0], reach[1], reach[3])
            if self.quota is not None:
                self.quota.load()
            seen = self._accept(index, candidates, seen)
        if self.quota is not None:
            self.quota.note(self.picked[before : self.filled], reach)
        return seen

    @cfunc
    def _accept(self, index: Any, candidates: cnp.ndarray, seen: i64) -> i64:
        """Stops at a candidate whose window is not loaded."""
        given, count = n.ints(candidates), n.size_of(candidates)
        out, room, window = n.ints(self.picked), n.size_of(self.picked), self._window
        most: i64 = 0 if self.quota is None else self.quota.most
        steps: View
        uses: View
        if index is not None:
            steps = n.view_of(index.steps)
            uses = n.view_of(index.uses) if most else steps
            back, span = min(window.back, 8), min(window.back, 8) + min(window.ahead, 128) + 1
            for at in given[
                seen : min(count, seen + room, seen + 4096)
            ]:  # Neighbours often follow.
                n.prefetch_span(
                    steps.data + (at - back) * steps.record_bytes, span * steps.record_bytes
                )
        while seen < count and self.filled < room:
            at = given[seen]
            is_fit: i64 = at >= 0 if index is None or at < 0 else _is_whole(steps, at, window)
            if is_fit == _NOT_LOADED:
                break
            seen += 1
            is_fit = is_fit and not (most and _turns_left(steps, uses, at, window, most) <= 0)
            if is_fit and (self.replace or self._is_new(at)):
                if most:
                    _charge(steps, uses, at, window, 1)
                out[self.filled], self.filled = at, self.filled + 1
        return seen

    @cfunc
    def _is_new(self, at: i64) -> cython.bint:
        """Add a place to the set, and say whether it was absent."""
        taken, mask = cast(Ints, cnp.PyArray_DATA(self._taken)), n.size_of(self._taken) - 1
        slot: i64 = cast(u64, at) * 40503 & mask
        while taken[slot] != 0 and taken[slot] != at + 1:
            slot = (slot + 1) & mask
        is_new, taken[slot] = taken[slot] == 0, at + 1
        return is_new


def ones(count: i64) -> Any:
    """The weights of a draw that has none."""
    result = n.new_array(count, cnp.NPY_FLOAT32)
    out = cast(cython.p_float, n.bytes_of(result))
    for i in range(count):
        out[i] = 1
    return result


def ranked(table: Any, lo: i64, hi: i64, key: u64, start: i64, stop: i64) -> Any:
    """Rows of ranks and ids, for the live steps whose keyed hash is from `start` to `stop`.

    It is of an id without its epoch, which is all that a rewind changes.
    """
    in_epoch: u64 = 0xFFFFFFFF
    last_rank: u64 = 0x7FFFFFFFFFFFFFFE
    steps, result = n.view_of(table), n.new_array(0, cnp.NPY_INT64)
    for is_filling in range(2):
        out, total, count = n.ints(result), n.size_of(result) // 2, 0
        for at in range(lo, hi):
            step = n.step_at(steps, at)
            rank: i64 = min(n.scramble(n.scramble(step.id & in_epoch) ^ key) >> 1, last_rank)
            if start <= rank < stop and step.flags & n.LIVE:
                if is_filling:
                    out[count], out[total + count] = rank, step.id
                count += 1
        result = result if is_filling else n.new_array(2 * count, cnp.NPY_INT64)
    return result.reshape(2, count)


# Groups


def sort_by_group(positions: Any, codes: Any, ranks: Any, edges: Any, members: Any) -> i64:
    """A counting sort. Group k ends up in `members[edges[k] : edges[k + 1]]`. Returns the count."""
    at, code, rank, edge = n.ints(positions), n.int32s(codes), n.ints(ranks), n.ints(edges)
    out, count = n.ints(members), 0
    for i in range(n.size_of(codes)):
        if rank[code[i]] < 0:
            rank[code[i]], count = count, count + 1
        edge[rank[code[i]] + 2] += 1
    for group in range(count):
        edge[group + 2] += edge[group + 1]
    for i in range(n.size_of(positions)):
        out[edge[rank[code[i]] + 1]] = at[i]
        edge[rank[code[i]] + 1] += 1
    return count


def leave_groups(members: Any, spans: Any, codes: Any, origin: i64, dead: Any) -> Any:
    """Returns each one's group's oldest member afterwards, or -1."""
    result = n.new_like(dead, cnp.NPY_INT64)
    pool, groups = n.ints(members), cast(cython.pointer[Span], n.ints(spans))
    code, gone, heirs = n.int32s(codes) - origin, n.ints(dead), n.ints(result)
    for i in range(n.size_of(dead)):
        heirs[i] = -1
        if code[gone[i]] >= 0:
            span, code[gone[i]] = groups + code[gone[i]], -1
            at = span.first
            while pool[at] != gone[i]:
                at += 1
            for to in range(at, span.first, -1):
                pool[to] = pool[to - 1]
            span.first, span.size = span.first + 1, span.size - 1
            heirs[i] = pool[span.first] if span.size else -1
    return result


def join_groups(
    members: Any, spans: Any, codes: Any, origin: i64, used: i64, fresh: Any, given: Any
) -> i64:
    """Returns how much of the pool of `members` is then used, or -1 if it is too short."""
    pool, groups = n.ints(members), cast(cython.pointer[Span], n.ints(spans))
    code, at, own = n.int32s(codes) - origin, n.ints(fresh), n.int32s(given)
    for i in range(n.size_of(fresh)):
        span = groups + own[i]
        if span.first + span.size == span.end:
            if used + 2 * span.size + 1 > n.size_of(members):
                return -1
            for member in range(span.size):
                pool[used + member] = pool[span.first + member]
            span.first, span.end = used, used + 2 * span.size + 1
            used = span.end
        pool[span.first + span.size], code[at[i]] = at[i], own[i]
        span.size += 1
    return used
