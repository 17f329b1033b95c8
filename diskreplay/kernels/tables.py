"""The paged tables of the index: their marks, their pages, and finding and checking records.

The pages that a function reads must be loaded, unless it says otherwise.
"""

import mmap
from typing import Any

import cython
from cython import cast, cfunc
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import (
    Bytes,
    View,
    i64,
    u64,
)
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.posix.mman import POSIX_MADV_WILLNEED, posix_madvise

cnp.import_array()

_BLOCK = cython.declare(i64, 1 << n.MARK_BLOCK_SHIFT)
_BLOCK_BYTES = cython.declare(i64, _BLOCK // 8)
_SYSTEM_PAGE = cython.declare(i64, mmap.PAGESIZE)


# Marks, laid out as index/marks.py says


@cfunc
def _ones(byte: i64) -> i64:
    return (byte * 0x08040201 >> 3 & 0x11111111) % 15


def mark_all(bits: cnp.ndarray, base: i64, positions: Any) -> None:
    positions = n.as_ints(positions)
    marks, size, at = n.bytes_of(bits), n.size_of(bits), n.ints(positions)
    for i in range(n.size_of(positions)):
        if at[i] >= base:
            n.mark_bit(marks, size, at[i] - base)


def set_range(bits: cnp.ndarray, lo: i64, hi: i64, value: cython.bint) -> i64:
    """Returns how many were set before."""
    marks, last, count = n.bytes_of(bits), n.size_of(bits) - 1, 0
    for block in range(lo // _BLOCK, (hi - 1) // _BLOCK + 1 if lo < hi else 0):
        start, stop = max(lo, block * _BLOCK), min(hi, (block + 1) * _BLOCK)
        if value or marks[last - block]:
            for at in range(start >> 3, (stop + 7) >> 3):
                mask: i64 = (255 << max(start - 8 * at, 0)) & (255 >> max(8 * at + 8 - stop, 0))
                count += _ones(marks[at] & mask)
                marks[at] = marks[at] | mask if value else marks[at] & ~mask
            marks[last - block] = value or stop - start < _BLOCK
    return count


def absorb(
    bits: cnp.ndarray, base: i64, other: cnp.ndarray, other_base: i64, shift: i64, counts: Any
) -> None:
    """`counts`, unless it is None, gains the new members by `position >> shift`."""
    marks, last, theirs = n.bytes_of(bits), n.size_of(bits) - 1, n.bytes_of(other)
    their_last: i64 = n.size_of(other) - 1
    ahead: i64 = (base - other_base) // _BLOCK
    for block in range(max(ahead, 0), (their_last + 1) // (_BLOCK_BYTES + 1)):
        if theirs[their_last - block]:
            own, given = marks + (block - ahead) * _BLOCK_BYTES, theirs + block * _BLOCK_BYTES
            marks[last - block + ahead] = 1
            if counts is not None:
                _tally(own, given, other_base + block * _BLOCK, shift, counts)
            for at in range(_BLOCK_BYTES):
                own[at] |= given[at]


@cfunc
def _tally(own: Bytes, given: Bytes, first: i64, shift: i64, counts: Any) -> cython.void:
    """Count the bits that a block would gain. A group may be as short as one bit."""
    size: i64 = min(cast(i64, 1) << shift, _BLOCK)
    start: i64
    for part in range(_BLOCK // size):
        start = part * size
        mask: i64 = ((1 << min(size, 8)) - 1) << (start & 7)
        gained: i64 = 0
        for at in range(start >> 3, (start + size + 7) >> 3):
            gained += _ones(given[at] & ~own[at] & mask)
        if gained:
            counts[first + start >> shift] = counts.get(first + start >> shift, 0) + gained


def start_of_run(bits: cnp.ndarray, stop: i64) -> i64:
    """The bit from which all are set, up to `stop`."""
    marks = n.bytes_of(bits)
    while stop > 0 and marks[stop - 1 >> 3] >> (stop - 1 & 7) & 1:
        stop -= 8 if stop & 7 == 0 and marks[stop - 1 >> 3] == 255 else 1
    return stop


def list_marks(bits: cnp.ndarray, base: i64, blocks: cnp.ndarray, clear: cython.bint) -> Any:
    marks, block, count = n.bytes_of(bits), n.ints(blocks), 0
    for i in range(n.size_of(blocks)):
        for at in range(block[i] * _BLOCK_BYTES, (block[i] + 1) * _BLOCK_BYTES):
            count += _ones(marks[at])
    result = n.new_array(count + 1, cnp.NPY_INT64)  # A spare entry saves a branch.
    out, count = n.ints(result), 0
    for i in range(n.size_of(blocks)):
        for at in range(block[i] * _BLOCK_BYTES, (block[i] + 1) * _BLOCK_BYTES):
            if marks[at]:
                for bit in range(8):
                    out[count] = base + 8 * at + bit
                    count += marks[at] >> bit & 1
                marks[at] *= not clear
        marks[n.size_of(bits) - 1 - block[i]] = not clear
    return result[:count]


# Pages. Each of these marks those that it finds absent as wanted, and says whether there were any.


def want_positions(table: Any, positions: Any) -> cython.bint:
    positions = n.as_ints(positions)
    view, at, is_lacking = n.view_of(table), n.ints(positions), False
    for i in range(n.size_of(positions)):
        is_lacking |= n.lacks(view, at[i])
    return is_lacking


def want_ids(table: Any, ids: Any) -> cython.bint:
    ids = n.as_ints(ids)
    known, wanted, is_lacking = n.sorted_of(table), n.ints(ids), False
    for i in range(n.size_of(ids)):
        is_lacking |= n.lacks(known.table, n.page_of_id(known, wanted[i])[0])
    return is_lacking


def want_along(
    table: Any, starts: cnp.ndarray, lengths: cnp.ndarray, forward: cython.bint, stop: i64
) -> cython.bint:
    """Follows links as far as it can, and leaves `starts` and `lengths` for the next call."""
    steps, at, left, is_lacking = n.view_of(table), n.ints(starts), n.ints(lengths), False
    for i in range(n.size_of(starts)):
        while at[i] >= 0 and not n.lacks(steps, at[i]):
            step = n.step_at(steps, at[i])
            goes_on: cython.bint = left[i] > 0 and step.flags & (n.LIVE | stop) == n.LIVE
            at[i] = (step.after if forward else step.before) if goes_on else -1
            left[i] -= 1
        is_lacking = is_lacking or at[i] >= 0
    return is_lacking


# Page files


def locate(pages: cnp.ndarray, per_file: i64, files: dict[int, Any]) -> Any:
    """Find the pages that some files hold, and have the disk start on them all.

    `files` has each group's head and content. Returns which of `pages` were found, their chunks as
    a `Decoding` takes them, and the first whose CRC is not the head's, or -1.
    """
    page, count = n.ints(pages), 0
    which, table = n.new_like(pages, cnp.NPY_INT64), n.new_array(6 * len(pages), cnp.NPY_INT64)
    found, chunks = n.ints(which), cast(n.Chunks, n.ints(table))
    crcs = n.ints(table) + 5 * n.size_of(pages)
    for i in range(n.size_of(pages)):
        file = files.get(page[i] // per_file)
        if file is not None and 3 * (page[i] % per_file) < n.size_of(file[0]):
            entry = n.ints(file[0]) + 3 * (page[i] % per_file)
            if entry[0] < entry[1]:
                address = cast(i64, n.bytes_of(file[1])) + entry[0]
                chunks[count] = n.Chunk(
                    address, entry[1] - entry[0] - n.CRC_BYTES, count, count + 1, cython.NULL
                )
                found[count], crcs[count], count = i, entry[2], count + 1
    thread = n.release_gil(count > 16)
    wrong = _first_unlike(chunks, crcs, count)
    n.restore_gil(thread)
    return which[:count], table[: 5 * count].reshape(-1, 5), wrong


@cfunc
@cython.exceptval(check=False)
def _first_unlike(chunks: n.Chunks, crcs: n.Ints, count: i64) -> i64:
    for chunk in chunks[:count]:
        lead: i64 = chunk.address % _SYSTEM_PAGE
        size: i64 = lead + chunk.size + n.CRC_BYTES
        posix_madvise(cast(Bytes, chunk.address - lead), size, POSIX_MADV_WILLNEED)
    for i in range(count):
        end = cast(Bytes, chunks[i].address) + chunks[i].size
        if chunks[i].size < 0 or cast(i64, n.load(end, n.CRC_BYTES)) != crcs[i]:
            return i
    return -1


@cfunc
@cython.exceptval(check=False)
def _transpose(plain: Bytes, turned: Bytes, rows: i64, columns: i64) -> cython.void:
    """In squares of 8 bytes by 8, of which the last overlap the others."""
    if rows < 8 or columns < 8:
        for column in range(columns):
            for row in range(rows):
                turned[column * rows + row] = plain[row * columns + column]
        return
    for across in range((columns + 7) >> 3):
        for down in range((rows + 7) >> 3):
            left: i64 = min(8 * across, columns - 8)
            top: i64 = min(8 * down, rows - 8)
            n.transpose_square(
                plain + top * columns + left, columns, turned + left * rows + top, rows
            )


def transpose(source: cnp.ndarray, target: cnp.ndarray, chosen: Any, columns: i64) -> None:
    """Each chosen row of `source` is a matrix of bytes. `target`, which may be the same array,
    gets its transpose in that row."""
    size: i64 = cnp.PyArray_DIM(target, 1)
    is_in_place: cython.bint = source is target
    chosen, spare = n.as_ints(chosen), n.new_array(size * is_in_place, cnp.NPY_UINT8)
    given, turned, copy = n.bytes_of(source), n.bytes_of(target), n.bytes_of(spare)
    row, count = n.ints(chosen), n.size_of(chosen)
    thread = n.release_gil(count * size > 2**20)
    for i in range(count):
        plain = given + row[i] * size
        if is_in_place:
            plain = cast(Bytes, memcpy(copy, plain, size))
        _transpose(plain, turned + row[i] * size, size // columns, columns)
    n.restore_gil(thread)


# Records


def copy_loaded(
    table: Any, positions: cnp.ndarray, records: cnp.ndarray, inward: cython.bint
) -> i64:
    """Copy records into a table, or out of it. Returns how many it skips as not loaded."""
    view, at, given = n.view_of(table), n.ints(positions), n.bytes_of(records)
    size, count, skipped = view.record_bytes, n.size_of(positions), 0
    for i in range(count):
        n.prefetch(view.data + at[min(i + 16, count - 1)] * size)
        if view.pages[max(at[i], view.base) >> view.shift] != n.LOADED:
            skipped += 1
        elif inward:
            n.copy_value(n.record_at(view, at[i]), given + i * size, size)
        else:
            n.copy_value(given + i * size, n.record_at(view, at[i]), size)
    return skipped


def move_records(target: cnp.ndarray, to: cnp.ndarray, source: Any, rows: cnp.ndarray) -> None:
    """`target[to] = source[rows]`, with no copy in between."""
    out, given, place, row = n.bytes_of(target), n.bytes_of(source), n.ints(to), n.ints(rows)
    size: i64 = cnp.PyArray_NBYTES(target) // max(len(target), 1)
    places, sources = len(target), len(source)
    for i in range(n.size_of(rows)):
        n.require(0 <= place[i] < places and 0 <= row[i] < sources)
        n.copy_value(out + place[i] * size, given + row[i] * size, size)


def differing(table: Any, first: i64, records: cnp.ndarray) -> Any:
    """The positions from `first` on whose records differ from these, which are bytes."""
    view, old = n.view_of(table), n.bytes_of(records)
    count: i64 = 0
    size = view.record_bytes
    result = n.new_array(n.size_of(records) // size, cnp.NPY_INT64)
    out = n.ints(result)
    for i in range(n.size_of(result)):
        out[count] = first + i
        count += memcmp(n.record_at(view, first + i), old + i * size, size) != 0
    return result[:count]


def position_from(table: Any, wanted: i64) -> i64:
    """The position of the first record whose id is `wanted` or more."""
    known = n.sorted_of(table)
    lo, hi = n.page_of_id(known, wanted)
    return n.first_from(known.table, lo, hi, wanted)


def find_live(table: Any, ids: Any, are_episodes: cython.bint) -> Any:
    """The position of each step or episode, or -1 if it is gone."""
    ids = n.as_ints(ids)
    result = n.new_like(ids, cnp.NPY_INT64)
    known, wanted, out = n.sorted_of(table), n.ints(ids), n.ints(result)
    view, count = known.table, n.size_of(ids)
    if not view.has_absent and view.start < view.count:  # Right where ids have no gaps.
        offset = view.count - 1 - n.id_at(view, view.count - 1)
        for i in range(min(count, 4096)):
            n.prefetch(view.data + cast(u64, wanted[i] + offset) * view.record_bytes)
    for i in range(count):
        at = out[i] = n.find(known, wanted[i])
        if at >= 0 and are_episodes:
            out[i] = at if n.episode_at(view, at).live > 0 else -1
        elif at >= 0:
            out[i] = at if n.step_at(view, at).flags & n.LIVE else -1
    return result


def describe(table: Any, positions: Any) -> Any:
    """Each step's id, episode, ref and flags. -1 is padding."""
    positions = n.as_ints(positions)
    result = [n.new_like(positions, cnp.NPY_INT64) for _ in range(4)]
    ids, episodes = n.ints(result[0]), n.ints(result[1])
    refs, flags = n.ints(result[2]), n.ints(result[3])
    steps, at = n.view_of(table), n.ints(positions)
    for i in range(n.size_of(positions)):
        ids[i], episodes[i], refs[i], flags[i] = -1, -1, -1, 0
        if at[i] >= 0:
            step = n.step_at(steps, at[i])
            ids[i], episodes[i], refs[i], flags[i] = step.id, step.episode, 2 * step.row, step.flags
    return result


def follow(table: Any, firsts: Any, lengths: Any) -> Any:
    """The positions of so many steps from each of some on, one run after another."""
    firsts, lengths = n.as_ints(firsts), n.as_ints(lengths)
    result = n.new_array(lengths.sum(), cnp.NPY_INT64)
    steps, first, length, out = n.view_of(table), n.ints(firsts), n.ints(lengths), n.ints(result)
    for i in range(n.size_of(firsts)):
        for k in range(length[i]):
            out[k] = max(n.step_at(steps, out[k - 1]).after, 0) if k else first[i]
        out += length[i]
    return result


def start_of_newest(table: Any, head: i64, end: i64, count: i64) -> Any:
    """The position from which the newest `count` live steps lie, and how many were not found."""
    steps = n.view_of(table)
    while end > head and count > 0:
        end -= 1
        count -= n.step_at(steps, end).flags & n.LIVE
    return end, count


def extend_numbers(table: Any, positions: Any, numbers: cnp.ndarray, base: i64) -> cython.bint:
    """Number the steps that begin an episode or follow a known one. True if any is left."""
    positions = n.as_ints(positions)
    steps, at, known, is_left = n.view_of(table), n.ints(positions), n.int32s(numbers) - base, False
    for i in range(n.size_of(positions)):
        if known[at[i]] == 0:
            before = n.earlier(steps, at[i])
            if n.step_at(steps, at[i]).flags & n.FIRST:
                known[at[i]] = 1
            elif before >= base and known[before]:
                known[at[i]] = known[before] + 1
            else:
                is_left = True
    return is_left


# Checking what was read


def steps_fit(records: cnp.ndarray, end: i64, rows: i64) -> cython.bint:
    steps = cast(n.StepPointer, n.items_of(records, cython.sizeof(n.Step)))
    for step in steps[: n.size_of(records)]:
        has_row: cython.bint = 0 <= step.row < rows or step.row >= n.TAIL or not step.flags & n.LIVE
        if not (has_row and -1 <= step.before < end and -1 <= step.after < end):
            return False
    return True


@cfunc
def _are_linked(steps: View, first: i64, second: i64) -> cython.bint:
    if first < steps.start:
        return False
    one, other = n.step_at(steps, first), n.step_at(steps, second)
    return one.flags & other.flags & n.LIVE and one.after == second and other.before == first


def links_hold(
    index: Any, in_episodes: cnp.ndarray, in_segments: cnp.ndarray, tail_slots: i64
) -> cython.bint:
    """Counts each live step off the counts of its episode and its segment."""
    steps, streams = n.view_of(index.steps), n.view_of(index.streams)
    episodes = n.sorted_of(index.episodes)
    counters = cast(n.CountersPointer, n.ints(index.counters))
    in_episode, in_segment = n.int32s(in_episodes) - episodes.table.start, n.int32s(in_segments)
    shift: i64 = index.segment_shift
    record: i64 = -1
    for at in range(steps.start, steps.count):
        step = n.step_at(steps, at)
        if not (n.id_at(steps, at - 1) if at > steps.start else -1) < step.id < counters.next_id:
            return False
        if not (-1 <= step.before < steps.count and -1 <= step.after < steps.count):
            return False
        if not step.flags & n.LIVE:
            continue
        if record < 0 or n.id_at(episodes.table, record) != step.episode:
            record = n.find(episodes, step.episode)
        if record < 0 or at < counters.head or step.before >= at or 0 <= step.after <= at:
            return False
        episode = n.episode_at(episodes.table, record)
        if episode.live <= 0 or (in_episode[record] == episode.live) != (episode.first == at):
            return False
        in_episode[record] -= 1
        if step.before >= 0 and not _are_linked(steps, step.before, at):
            return False
        if step.after < 0:
            if in_episode[record] or n.stream_at(streams, episode.stream).last != at:
                return False
        elif not _are_linked(steps, at, step.after) or (
            in_episode[record] and n.step_at(steps, step.after).episode != step.episode
        ):
            return False
        if 0 <= step.row < n.size_of(in_segments) << shift:
            in_segment[step.row >> shift] -= 1
        elif not 0 <= step.row - n.TAIL < tail_slots:
            return False
    return True
