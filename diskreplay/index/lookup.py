"""Finding records by id, and following links, in tables that may not be all loaded."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.records import LIVE
from diskreplay.index.table import Table, want
from diskreplay.native.intrinsics import kernel

_NO_FENCES = np.zeros(0, np.int64)

# A table's records, its fences, log2 of its page, its start and its count, as `find` takes them.
Sorted = tuple[Array, Array, int, int, int]


def sorted_table(table: Table, ids: Array | None = None) -> Sorted:
    """A table in which these flat ids can be looked up. Their pages are loaded for it."""
    if not table.absent:
        return table.data, _NO_FENCES, table.shift, table.start, table.count
    assert table.fences is not None
    table.fences.load_range()
    rest = table.fences.data[: table.fences.count], table.shift, table.start, table.count
    if ids is not None and _want_ids(table.pages, *rest, ids):
        table.load_wanted()
    return table.data, *rest


def position_from(table: Table, wanted: int) -> int:
    """The position of the first record whose id is `wanted` or more."""
    return _first_at_least(*sorted_table(table, np.array([wanted])), wanted)


def load_along(steps: Table, starts: Array, lengths: Array | int, forward: bool, stop: int) -> None:
    """Load the steps that some links lead through, up to one that has a `stop` flag."""
    at = np.array(starts, np.int64).reshape(-1)
    left = np.full(len(at), lengths, np.int64)
    while steps.absent and _want_along(
        steps.data, steps.pages, steps.shift, at, left, forward, stop
    ):
        steps.load_wanted()


@kernel
def _want_along(
    steps: Array, pages: Array, shift: int, at: Array, left: Array, forward: bool, stop: int
) -> bool:
    """Goes as far as it can, and leaves `at` and `left` for the next call."""
    is_lacking = False
    for i in range(len(at)):
        while at[i] >= 0:
            if want(pages, shift, at[i]):
                is_lacking = True
                break
            step = steps[at[i]]
            goes_on = left[i] > 0 and step.flags & (LIVE | stop) == LIVE
            at[i] = (step.after if forward else step.before) if goes_on else -1
            left[i] -= 1
    return is_lacking


@kernel
def _want_ids(pages: Array, fences: Array, shift: int, start: int, count: int, ids: Array) -> bool:
    is_lacking = False
    for wanted in ids:
        is_lacking |= want(pages, shift, _narrow(fences, shift, start, count, wanted)[0])
    return is_lacking


@kernel
def _narrow(fences: Array, shift: int, start: int, count: int, wanted: int) -> tuple[int, int]:
    """The page where an id belongs. The last that has a fence takes in all later ones."""
    lo, hi = start >> shift, len(fences) - 1
    if hi < lo:
        return start, count
    if wanted >= fences[hi]:
        return hi << shift, count
    guess = max(hi - 1 - ((fences[hi] - 1 - wanted) >> shift), lo)  # Right if ids have no gaps.
    if guess < hi and fences[guess] <= wanted < fences[guess + 1]:
        lo = guess
        hi = guess + 1
    while hi - lo > 1:
        middle = (lo + hi) >> 1
        lo, hi = (middle, hi) if fences[middle] <= wanted else (lo, middle)
    return lo << shift, min((lo + 1) << shift, count)


@kernel
def _search(records: Array, start: int, count: int, wanted: int) -> int:
    """Takes one probe where ids have no gaps."""
    if count <= start or wanted <= records[start].id:
        return start
    if wanted > records[count - 1].id:
        return count
    lo = max(count - 1 - (records[count - 1].id - wanted), start)
    hi = min(start + wanted - records[start].id, count - 1)
    if records[lo].id >= wanted:
        return lo
    if records[hi - 1].id < wanted:
        return hi
    while lo < hi:
        middle = (lo + hi) >> 1
        if records[middle].id < wanted:
            lo = middle + 1
        else:
            hi = middle
    return lo


@kernel
def _first_at_least(
    records: Array, fences: Array, shift: int, start: int, count: int, wanted: int
) -> int:
    lo, hi = _narrow(fences, shift, start, count, wanted)
    return _search(records, lo, hi, wanted)


@kernel
def find(records: Array, fences: Array, shift: int, start: int, count: int, wanted: int) -> int:
    lo, hi = _narrow(fences, shift, start, count, wanted)
    at = _search(records, lo, hi, wanted)
    return at if lo <= at < hi and records[at].id == wanted else -1


@kernel
def find_steps(
    steps: Array, fences: Array, shift: int, start: int, count: int, ids: Array, positions: Array
) -> None:
    """Each id's position, or -1 if it is gone."""
    for i in range(len(ids)):
        at = find(steps, fences, shift, start, count, ids[i])
        positions[i] = at if at >= 0 and steps[at].flags & LIVE != 0 else -1


@kernel
def find_episodes(
    episodes: Array, fences: Array, shift: int, start: int, count: int, ids: Array, found: Array
) -> None:
    for i in range(len(ids)):
        at = find(episodes, fences, shift, start, count, ids[i])
        found[i] = at if at >= 0 and episodes[at].live > 0 else -1


@kernel
def describe(steps: Array, positions: Array, out: Array) -> None:
    """Fill the rows of `out` with each step's id, episode, ref and flags. -1 is padding."""
    for i in range(len(positions)):
        if positions[i] < 0:
            out[0, i], out[1, i], out[2, i], out[3, i] = -1, -1, -1, 0
        else:
            step = steps[positions[i]]
            out[0, i], out[1, i] = step.id, step.episode
            out[2, i], out[3, i] = 2 * step.row, step.flags


@kernel
def list_episode_steps(steps: Array, episodes: Array, chosen: Array, positions: Array) -> None:
    """The live positions of some episode records, one episode after another."""
    filled = 0
    for record in chosen:
        at = episodes[record].first
        for _ in range(episodes[record].live):
            positions[filled] = at
            filled += 1
            at = max(steps[at].after, 0)


@kernel
def start_of_newest(steps: Array, head: int, end: int, count: int) -> tuple[int, int]:
    """The position from which the newest `count` live steps lie, and how many were not found."""
    at = end
    while at > head and count > 0:
        at -= 1
        count -= steps[at].flags & LIVE
    return at, count
