"""Following a stream's links: whether a step's window is whole, and which steps are in it."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import FIRST, GAP_AFTER, GAP_BEFORE, LAST, LIVE
from diskreplay.native.intrinsics import kernel

_LOST = -2
_EDGE = -1


class Reach(NamedTuple):
    """How far a window extends from its step. It stops early at the episode's edges.

    Attributes:
        full: the window must not stop early going forward.
        across: going forward, it passes into the stream's next episodes.
    """

    back: int = 0
    ahead: int = 0
    full: bool = False
    across: bool = False


@kernel
def _earlier(steps: Array, at: int) -> int:
    if steps[at].flags & FIRST:
        return _EDGE
    return _LOST if steps[at].flags & GAP_BEFORE else steps[at].before


@kernel
def _later(steps: Array, at: int, across: bool) -> int:
    if steps[at].flags & LAST and not across:
        return _EDGE
    return _LOST if steps[at].flags & GAP_AFTER else steps[at].after


@kernel
def is_whole(steps: Array, start: int, back: int, ahead: int, full: bool, across: bool) -> bool:
    if not steps[start].flags & LIVE:
        return False
    at = start
    for _ in range(back):
        at = _earlier(steps, at)
        if at < 0:
            break
    if at == _LOST:
        return False
    at = start
    for _ in range(ahead):
        at = _later(steps, at, across)
        if at < 0:
            return at == _EDGE and not full
    return True


@kernel
def _mark_whole(
    steps: Array, positions: Array, back: int, ahead: int, full: bool, across: bool, out: Array
) -> None:
    for i in range(len(positions)):
        out[i] = positions[i] >= 0 and is_whole(steps, positions[i], back, ahead, full, across)


@kernel
def _walk(steps: Array, positions: Array, back: int, across: bool, out: Array) -> None:
    for i in range(len(positions)):
        out[i, back] = positions[i]
        for k in range(back, 0, -1):
            out[i, k - 1] = max(_earlier(steps, out[i, k]), -1) if out[i, k] >= 0 else -1
        for k in range(back, out.shape[1] - 1):
            out[i, k + 1] = max(_later(steps, out[i, k], across), -1) if out[i, k] >= 0 else -1


@kernel
def _farthest(steps: Array, positions: Array, ahead: int) -> int:
    farthest = 0
    for at in positions:
        taken = 0
        while taken < ahead and _later(steps, at, False) >= 0:
            at, taken = _later(steps, at, False), taken + 1
        farthest = max(farthest, taken)
    return farthest


def whole(index: Index, positions: Array, reach: Reach) -> Array:
    marks = np.empty(len(positions), bool)
    _mark_whole(index.steps.data, positions, *reach, marks)
    return marks


def walk(index: Index, positions: Array, reach: Reach) -> Array:
    """Each window's positions, oldest first, with -1 past an edge. Its step is at `reach.back`."""
    windows = np.empty((len(positions), reach.back + 1 + reach.ahead), np.int64)
    _walk(index.steps.data, positions, reach.back, reach.across, windows)
    return windows


def trimmed(index: Index, positions: Array, reach: Reach) -> Reach:
    """The same windows, with no forward room that all of them would leave empty."""
    return reach._replace(ahead=_farthest(index.steps.data, positions, reach.ahead))
