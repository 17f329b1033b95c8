"""Kernels that read the step and episode tables."""

from diskreplay.batch import Array
from diskreplay.index.records import LIVE
from diskreplay.native.intrinsics import kernel


@kernel
def first_at_least(records: Array, count: int, wanted: int) -> int:
    """The first record whose id is `wanted` or more. Takes one probe where ids have no gaps."""
    if count == 0 or wanted <= records[0].id:
        return 0
    if wanted > records[count - 1].id:
        return count
    lo = max(count - 1 - (records[count - 1].id - wanted), 0)
    hi = min(wanted - records[0].id, count - 1)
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
def find(records: Array, count: int, wanted: int) -> int:
    at = first_at_least(records, count, wanted)
    return at if at < count and records[at].id == wanted else -1


@kernel
def find_steps(steps: Array, end: int, ids: Array, positions: Array) -> int:
    """Each id's position, or -1 if it is gone. Returns how many are live."""
    found = 0
    for i in range(len(ids)):
        at = find(steps, end, ids[i])
        live = at >= 0 and steps[at].flags & LIVE != 0
        positions[i] = at if live else -1
        found += live
    return found


@kernel
def find_episodes(episodes: Array, count: int, ids: Array, found: Array) -> None:
    for i in range(len(ids)):
        at = find(episodes, count, ids[i])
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
def start_of_newest(steps: Array, head: int, end: int, count: int) -> int:
    """The position from which the newest `count` live steps lie."""
    at = end
    while at > head and count > 0:
        at -= 1
        count -= steps[at].flags & LIVE
    return at
