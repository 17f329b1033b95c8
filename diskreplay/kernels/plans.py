"""Reading by a plan: from chosen steps to the rows of each field, and from those to a batch.

A *ref* names a value: twice its step's row, plus one for its `next_obs`. -1 asks for zeros.
"""

from typing import Any

import cython
from cython import cast, cfunc
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import (
    Floats,
    Ints,
    View,
    i64,
)
from cython.cimports.libc.math import pow

cnp.import_array()

_SIMPLE = frozenset({int, float, str, bool, type(None), range, type})
_LONG_RETURN = cython.declare(i64, 64)


@cython.final
@cython.cclass
class Memo:
    """Remembers what a function gives for arguments that are plain, equal and of the same types."""

    _make: Any
    _known: dict[Any, Any]

    def __init__(self, make: Any) -> None:
        self._make, self._known = make, {}

    def get(self, *arguments: Any) -> Any:
        try:
            key = _frozen(arguments)
        except TypeError:
            return self._make(*arguments)
        result = self._known.get(key)
        if result is None:
            if len(self._known) >= 256:
                self._known.clear()
            result = self._known[key] = self._make(*arguments)
        return result


@cfunc
def _frozen(value: Any) -> Any:
    kind = type(value)
    if kind in _SIMPLE:
        return value if kind is int or value is None else (kind, value)
    if kind is tuple or kind is list:
        return (kind, *[_frozen(item) for item in value])
    if kind is dict:
        return (kind, *[_frozen(item) for item in value.items()])
    if kind is cnp.ndarray and value.dtype.kind in "iu":
        return value.dtype, value.shape, value.tobytes()
    raise TypeError(kind)


@cfunc
def _shaped(like: cnp.ndarray, width: i64, kind: cython.int) -> cnp.ndarray:
    """With one more dimension than `like`, unless `width` is negative."""
    dims, count = cython.declare(cnp.npy_intp[8]), cnp.PyArray_NDIM(like)
    for axis in range(count):
        dims[axis] = cnp.PyArray_DIM(like, axis)
    dims[count] = width
    return cnp.PyArray_EMPTY(count + (width >= 0), dims, kind, 0)


@cfunc
def _walk(steps: View, out: Ints, back: i64, ahead: i64, across: cython.bint) -> cython.bint:
    """Fill in the positions around `out[0]`, with -1 past an edge. False if a page lacks."""
    if n.lacks(steps, out[0]):
        return False
    for k in range(back):
        out[-k - 1] = max(n.earlier(steps, out[-k]), -1) if out[-k] >= 0 else -1
        if n.lacks(steps, out[-k - 1]):
            return False
    for k in range(ahead):
        out[k + 1] = max(n.later(steps, out[k], across), -1) if out[k] >= 0 else -1
        if n.lacks(steps, out[k + 1]):
            return False
    return True


def walk(index: Any, positions: Any, back: i64, ahead: i64, across: cython.bint) -> Any:
    """Each window's positions, oldest first, with its own step at `back`. They are then loaded."""
    positions = n.as_ints(positions)
    result = _shaped(positions, back + 1 + ahead, cnp.NPY_INT64)
    steps, at, out = n.view_of(index.steps), n.ints(positions), n.ints(result) + back
    for i in range(n.size_of(positions)):
        out[0] = at[i]
        if not _walk(steps, out, back, ahead, across):
            index.load_around(positions, back, ahead, across)
            steps = n.view_of(index.steps)
            if not _walk(steps, out, back, ahead, across):
                raise index.steps.directory.damaged(at[i] >> steps.shift, "a link leads astray")
        out += back + 1 + ahead
    return result


@cython.final
@cython.cclass
class Lane:
    """Which steps of a window some fields are read from: a start and some shifts.

    Args:
        shifts: None for the start alone, with no dimension of its own.
        from_last: start at the last step of an n-step return, and not at the chosen one.
        is_padded: give zeros past an edge, where otherwise the edge repeats.
        nexts: how many of the last entries are `next_obs`.
        gives_positions: for mutable fields, which the index holds.
    """

    shifts: cnp.ndarray
    from_last: cython.bint
    is_padded: cython.bint
    nexts: i64
    gives_positions: cython.bint

    def __init__(
        self, shifts: Any, from_last: Any, is_padded: Any, nexts: i64, gives_positions: Any
    ) -> None:
        self.shifts = None if shifts is None else n.as_ints(shifts)
        self.from_last, self.is_padded = from_last, is_padded
        self.nexts, self.gives_positions = nexts, gives_positions


@cython.final
@cython.cclass
class _Windows:
    """The steps around each chosen one. `oldest` and `newest` are the shifts of its edges."""

    places: cnp.ndarray
    count: i64
    width: i64
    n_step: i64
    steps: View
    positions: Ints  # Of the first chosen step. Its window lies around it.
    oldest: Ints
    newest: Ints
    _arrays: tuple[Any, ...]

    @cfunc
    def find(self, index: Any, places: cnp.ndarray, back: i64, ahead: i64, n_step: i64) -> Any:
        self.places, self.count, self.width = places, n.size_of(places), back + 1 + ahead
        self.steps, self.n_step, around = n.view_of(index.steps), n_step, places
        if self.width > 1 or self.steps.has_absent:
            around, self.steps = walk(index, places, back, ahead, False), n.view_of(index.steps)
        self._arrays = around, _shaped(places, 2, cnp.NPY_INT64)
        self.positions, self.oldest = n.ints(self._arrays[0]) + back, n.ints(self._arrays[1])
        self.newest = self.oldest + self.count
        for i in range(self.count):
            own, lo, hi = self.positions + i * self.width, -back, ahead
            while lo < 0 and own[lo] < 0:
                lo += 1
            while hi > 0 and own[hi] < 0:
                hi -= 1
            self.oldest[i], self.newest[i] = lo, hi

    @cfunc
    def last(self, i: i64) -> i64:
        return min(self.newest[i], self.n_step - 1)

    @cfunc
    def along(self, lane: Lane) -> cnp.ndarray:
        """The refs or positions of a lane."""
        at: i64
        width: i64 = -1 if lane.shifts is None else n.size_of(lane.shifts)
        if lane.is_padded:
            width = min(self.n_step, self.width)
        result = _shaped(self.places, width, cnp.NPY_INT64)
        out = n.ints(result)
        shifts: Ints = cython.NULL if lane.shifts is None else n.ints(lane.shifts)
        width = abs(width)
        for i in range(self.count):
            own, lo, hi = self.positions + i * self.width, self.oldest[i], self.newest[i]
            start = self.last(i) if lane.from_last else 0
            for k in range(width):
                if lane.is_padded:
                    at = own[k] if k <= hi else -1
                else:
                    at = own[min(max(start + (shifts[k] if shifts else 0), lo), hi)]
                if at >= 0 and not lane.gives_positions:
                    at = 2 * n.step_at(self.steps, at).row + (width - k <= lane.nexts)
                out[i * width + k] = at
        return result

    @cfunc
    def valid(self, shifts: cnp.ndarray) -> cnp.ndarray:
        width = n.size_of(shifts)
        result = _shaped(self.places, width, cnp.NPY_BOOL)
        out, shift = n.bytes_of(result), n.ints(shifts)
        for i in range(self.count):
            is_real: cython.bint = self.positions[i * self.width] >= 0
            for k in range(width):
                out[i * width + k] = is_real and self.oldest[i] <= shift[k] <= self.newest[i]
        return result

    @cfunc
    def discounts(self, gamma: float) -> cnp.ndarray:
        result = n.new_like(self.places, cnp.NPY_FLOAT32)
        out = cast(cython.p_float, n.bytes_of(result))
        known, factor = 0, gamma
        for i in range(self.count):
            at = self.positions[i * self.width + self.last(i)]
            if self.last(i) != known:
                known, factor = self.last(i), pow(gamma, self.last(i) + 1)
            out[i] = 0 if at < 0 or n.step_at(self.steps, at).flags & n.TERMINAL else factor
        return result

    @cfunc
    def flagged(self, flag: i64) -> cnp.ndarray:
        result = n.new_like(self.places, cnp.NPY_BOOL)
        out, at = n.bytes_of(result), n.ints(self.places)
        for i in range(self.count):
            out[i] = at[i] >= 0 and n.step_at(self.steps, at[i]).flags & flag != 0
        return result

    @cfunc
    def identities(self) -> tuple[Any, ...]:
        result = n.new_like(self.places, cnp.NPY_INT64), n.new_like(self.places, cnp.NPY_INT64)
        ids, episodes, at = n.ints(result[0]), n.ints(result[1]), n.ints(self.places)
        for i in range(self.count):
            ids[i] = n.step_at(self.steps, at[i]).id if at[i] >= 0 else -1
            episodes[i] = n.step_at(self.steps, at[i]).episode if at[i] >= 0 else -1
        return result


@cython.cclass
class Reader:
    """The part of a `Plan` that every read runs. sampling/plan.py describes its attributes."""

    def locate(self, index: Any, places: Any) -> Any:
        """The stored fields' refs, and what `finish` needs."""
        plan, places = cast(object, self), n.as_ints(places)
        ahead: i64 = plan.reach[1]
        n_step: i64 = plan.reading[0]
        if n_step >= _LONG_RETURN:
            ahead = _farthest(index, places, ahead)
        windows: _Windows = _Windows.__new__(_Windows)
        windows.find(index, places, plan.reach[0], ahead, n_step)
        lanes = [windows.along(lane) for lane in plan.lanes]
        return {name: lanes[lane] for name, lane in plan.stored}, lanes, windows

    def read(self, index: Any, places: Any, read_rows: Any, kind: Any) -> Any:
        """A `Batch` or an `Episode` of these places, which may have any shape. -1 is padding.

        None if `read_rows` gives that.
        """
        refs, lanes, found = self.locate(index, places)
        windows: _Windows = found
        plan = cast(object, self)
        batch, reading = kind.__new__(kind), plan.reading
        about = batch.__dict__
        about["ids"], about["episode_ids"] = windows.identities()
        about["mask"], about["lengths"] = windows.flagged(n.LIVE), {}
        about["valid"] = {key: windows.valid(shifts) for key, shifts in plan.offsets}
        if reading[1] is not None:
            about["n_step"], about["gamma"] = reading[0], reading[1]
            about["discounts"] = windows.discounts(reading[1])
        firsts = windows.flagged(n.FIRST) if plan.marks_firsts else None
        columns = read_rows(refs, plan.needed_at_once)
        if columns is None:
            return None
        for name, lane in plan.mutable:
            columns[name] = _mutable_values(index.mutable[name], lanes[lane])
        if plan.sums_rewards:
            columns["reward"] = _discounted(columns["reward"], windows.places, reading[1])
        if plan.needs_finishing:
            plan.finish(columns, about["lengths"])
        about["_fields"] = _nested(plan.outline, columns)
        if firsts is not None:
            about["_fields"]["is_first"] = firsts
        return batch


@cfunc
def _farthest(index: Any, places: cnp.ndarray, ahead: i64) -> i64:
    """So that no room is made that all the windows would leave empty."""
    index.load_around(places, 0, ahead)
    steps, farthest = n.view_of(index.steps), 0
    for at in n.ints(places)[: n.size_of(places)]:
        taken = 0
        while at >= 0 and taken < ahead and n.later(steps, at, False) >= 0:
            at, taken = n.later(steps, at, False), taken + 1
        farthest = max(farthest, taken)
    return farthest


@cfunc
def _mutable_values(table: Any, positions: cnp.ndarray) -> Any:
    if table.absent:
        table.load(positions)
    rows = positions - table.base if table.base else positions
    result = cnp.PyArray_TakeFrom(table.data, rows, 0, cast(cnp.ndarray, cython.NULL), cnp.NPY_CLIP)
    at, out = n.ints(positions), n.bytes_of(result)
    size: i64 = table.record_bytes
    for i in range(n.size_of(positions)):
        for byte in range(size if at[i] < 0 else 0):
            out[i * size + byte] = 0
    return result


@cfunc
def _discounted(rewards: Any, places: cnp.ndarray, gamma: float) -> Any:
    """Added in order, so that a sum does not depend on the rest of its batch."""
    dtype, axis, shape = rewards.dtype, cnp.PyArray_NDIM(places), rewards.shape
    wide = rewards.astype("D" if dtype.kind == "c" else "d")
    sums = wide.take(0, axis)
    length: i64 = shape[axis]
    size = cnp.PyArray_NBYTES(sums) // 8 // max(n.size_of(places), 1)
    terms, out = cast(Floats, n.bytes_of(wide)), cast(Floats, n.bytes_of(sums))
    for k in range(1, length):
        factor = pow(gamma, k)
        for i in range(n.size_of(places)):
            for element in range(size):
                out[i * size + element] += terms[(i * length + k) * size + element] * factor
    return sums.astype(dtype if dtype.kind in "fc" else "f")


@cfunc
def _nested(outline: Any, columns: dict[Any, Any]) -> Any:
    if type(outline) is str:
        return columns[outline]
    if type(outline) is dict:
        return {key: _nested(part, columns) for key, part in cast(dict, outline).items()}
    return tuple([_nested(part, columns) for part in outline])
