"""Finding steps in the rosters of index/rosters.py."""

from typing import Any

import cython
from cython import cast, cfunc
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import Int32s, Roster, View, i64

cnp.import_array()


def locate(index: Any, rosters: Any, base: i64, members: Any, positions: cnp.ndarray) -> Any:
    """For each loaded step: its entry in `members`, and how many steps are before and after it.

    Also gives the records of the episodes that must first be listed anew.
    """
    count, at, stale = n.size_of(positions), n.ints(positions), []
    result = n.new_array(3 * count, cnp.NPY_INT64)
    steps, episodes, out = n.view_of(index.steps), n.sorted_of(index.episodes), n.ints(result)
    first, listed = cast(cython.pointer[Roster], n.ints(rosters)), n.int32s(members)
    for i in range(count):  # The entries are fetched together, and looked at afterwards.
        found: i64 = n.find(episodes, n.step_at(steps, at[i]).episode)
        record: i64 = max(found, episodes.table.start)
        roster = first + (record - base)
        out[i], out[count + i] = -1, record
        if _catch_up(steps, n.episode_at(episodes.table, record), roster, listed):
            out[i] = _guess(roster, at[i])
            n.prefetch(listed + out[i])
    for i in range(count):
        roster = first + (out[count + i] - base)
        if out[i] >= 0:
            out[i] = _entry_of(roster, listed, at[i], out[i])
        if out[i] < 0:
            stale.append(out[count + i])
        out[count + i], out[2 * count + i] = out[i] - roster.start, roster.stop - 1 - out[i]
    return result.reshape(3, count), stale


@cfunc
def _catch_up(
    steps: View, episode: n.EpisodePointer, roster: cython.pointer[Roster], listed: Int32s
) -> cython.bint:
    """Follow the steps that have left the episode's start or joined its end. False if that is not
    all that has happened."""
    if roster.episode != episode.id or roster.start == roster.stop:
        return False
    while roster.first < episode.first and roster.start + 1 < roster.stop:
        roster.start += 1
        roster.first = listed[roster.start]
    while roster.stop < roster.end:  # One that can no longer grow has no spare room.
        if n.lacks(steps, roster.last) or not n.step_at(steps, roster.last).flags & n.LIVE:
            return False
        last = n.step_at(steps, roster.last)
        if last.flags & n.LAST:
            roster.end = roster.stop
        elif last.after < 0:
            break
        elif n.lacks(steps, last.after) or roster.stop + 1 == roster.end:
            return False
        elif n.step_at(steps, last.after).episode != episode.id:
            roster.end = roster.stop
        else:
            listed[roster.stop] = roster.last = last.after
            roster.stop += 1
    # Every live step is now listed, so equal counts mean that no listed one has gone.
    return roster.first == episode.first and roster.stop - roster.start == episode.live


@cfunc
def _guess(roster: cython.pointer[Roster], at: i64) -> i64:
    """It is right where an episode's steps are evenly spaced."""
    if not roster.first <= at <= roster.last:
        return -1
    width: i64 = max(roster.last - roster.first, 1)
    return roster.start + (at - roster.first) * (roster.stop - 1 - roster.start) // width


@cfunc
def _entry_of(roster: cython.pointer[Roster], listed: Int32s, at: i64, middle: i64) -> i64:
    lo: i64 = roster.start
    hi: i64 = roster.stop - 1
    while lo <= hi and listed[middle] != at:
        lo, hi = (middle + 1, hi) if listed[middle] < at else (lo, middle - 1)
        middle = (lo + hi) >> 1
    return middle if lo <= hi else -1
