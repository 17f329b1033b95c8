"""Kernels that list the 4-byte words in which each row differs from the one before, and back.

A *listing* is each row's count of words as uint32, each word's gap from the one before as uint16,
the words themselves, and each row's last bytes that fill no word. `context` points to the entries
below. The routines have the form of `codec.Routine`.
"""

from functools import cache

from diskreplay.native.intrinsics import (
    c_function,
    call,
    kernel,
    load8,
    load32,
    load64,
    memcpy,
    store8,
    store32,
)

ROW_BYTES, REFERENCE, SCRATCH, ZSTD, ZSTD_CONTEXT = range(0, 40, 8)

_LONGEST_GAP = 0xFFFF
_LAST_BIT = 62


@kernel
def list_changes(context: int, chunk: int, size: int) -> int:
    """Write a chunk's listing to the scratch, which has room for the chunk twice.

    Returns its size, or -1 if it would be no smaller than the chunk.
    """
    row_bytes, listing = load64(context + ROW_BYTES), load64(context + SCRATCH)
    rows, rest = size // row_bytes, row_bytes & 3
    gaps, words, total = listing + 4 * rows, listing + size, 0
    most = (size - 1 - rows * (4 + rest)) // 6
    if most < 0:
        return -1
    before = load64(context + REFERENCE)
    for row in range(rows):
        start, last, counted = chunk + row * row_bytes, 0, total
        for word in range(row_bytes >> 2):
            value = load32(start + 4 * word)
            if value != load32(before + 4 * word) or word - last == _LONGEST_GAP:
                if total == most:
                    return -1
                store8(gaps + 2 * total, word - last)
                store8(gaps + 2 * total + 1, (word - last) >> 8)
                store32(words + 4 * total, value)
                total, last = total + 1, word
        store32(listing + 4 * row, total - counted)
        before = start
    end = gaps + 2 * total
    for word in range(total):
        store32(end + 4 * word, load32(words + 4 * word))
    end += 4 * total
    for row in range(rows):
        memcpy(end + row * rest, chunk + (row + 1) * row_bytes - rest, rest)
    return end + rows * rest - listing


@kernel
def _is_wanted(wanted: int, row: int) -> bool:
    return (wanted >> min(row, _LAST_BIT)) & 1 != 0


@kernel
def apply_changes(context: int, chunk: int, size: int, listed: int, wanted: int) -> bool:
    """Fill the `wanted` rows of a chunk from the listing in the scratch, if it is a sound one.

    Each is a copy of the last wanted row, brought up to date, so no other row is written.
    """
    row_bytes, listing = load64(context + ROW_BYTES), load64(context + SCRATCH)
    rows, rest, total = size // row_bytes, row_bytes & 3, 0
    if listed < 4 * rows:
        return False
    for row in range(rows):
        total += load32(listing + 4 * row)
    if listed != rows * (4 + rest) + 6 * total:
        return False
    gaps, before, applied = listing + 4 * rows, load64(context + REFERENCE), 0
    words, rests = gaps + 2 * total, gaps + 6 * total
    for row in range(rows):
        if _is_wanted(wanted, row):
            start = chunk + row * row_bytes
            memcpy(start, before, row_bytes)
            for earlier in range(applied, row + 1):
                at = 0
                for _ in range(load32(listing + 4 * earlier)):
                    at += 4 * (load8(gaps) | load8(gaps + 1) << 8)
                    if at + 4 > row_bytes:
                        return False
                    store32(start + at, load32(words))
                    gaps, words = gaps + 2, words + 4
            memcpy(start + row_bytes - rest, rests + row * rest, rest)
            before, applied = start, row + 1
    return True


def _encode(context: int, target: int, room: int, source: int, size: int, level: int) -> int:
    zstd, own = load64(context + ZSTD), load64(context + ZSTD_CONTEXT)
    scratch, listed = load64(context + SCRATCH), list_changes(context, source, size)
    stored = call(zstd, own, target, room, scratch, listed, level) if listed >= 0 else -1
    if stored >= 0 and is_sparse(listed, size):
        return stored
    plain = call(zstd, own, scratch, room, source, size, level)
    if plain >= 0 and not 0 <= stored < plain:
        memcpy(target, scratch, plain)
        return plain
    return stored


@kernel
def is_sparse(listed: int, size: int) -> bool:
    """Whether a listing is so short that it is not worth seeing what zstd alone would give."""
    return listed < size // 4


def _decode(context: int, target: int, room: int, source: int, size: int, wanted: int) -> int:
    zstd, own = load64(context + ZSTD), load64(context + ZSTD_CONTEXT)
    listed = call(zstd, own, target, room, source, size, 0)
    if listed < 0 or listed == room:
        return listed
    memcpy(load64(context + SCRATCH), target, listed)
    return room if apply_changes(context, target, room, listed, wanted) else -1


@cache
def routine(verb: str) -> int:
    """The address of the compiled "encode" or "decode"."""
    return c_function({"encode": _encode, "decode": _decode}[verb])
