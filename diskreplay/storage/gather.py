"""Kernels that copy rows out of mapped shards and the tail.

A *ref* names a value: twice the step's row, plus one for its `next_obs`; -1 asks for zeros.
A *stretch* is consecutive rows of one chunk, with the address that they go to.
"""

import mmap

from diskreplay.batch import Array
from diskreplay.native.intrinsics import (
    call,
    crc32c,
    kernel,
    load8,
    load32,
    load64,
    memcpy,
    memset,
    prefetch_span,
    store8,
    store32,
    store64,
)
from diskreplay.storage.shard import CRC_BYTES
from diskreplay.storage.tail import TAIL

DONE = -1
TAIL_REFS = 2 * TAIL

# The entries of an array's `layout`.
ROW_BYTES, CHUNK_SHIFT, SHARD_SHIFT, BODY_START, TAIL_SLOTS, TAIL_OWN, TAIL_NEXT = range(7)
# The columns of its table of `shards`. EDGES points to each chunk's offset and the last one's end,
# and STATES to a byte for each chunk.
ADDRESS, CHUNKS, EDGES, STATES = range(4)
ABSENT, PRESENT, VERIFIED = range(3)
# The columns of a table of `stretches`.
ROW, COUNT, TARGET = range(3)

_PAGE = mmap.PAGESIZE
_WILL_NEED = mmap.MADV_WILLNEED
_GROUP = 32


@kernel
def _copy(target: int, source: int, size: int) -> None:
    if size == 8:
        store64(target, load64(source))
    elif size == 4:
        store32(target, load32(source))
    elif size == 1:
        store8(target, load8(source))
    else:
        memcpy(target, source, size)


@kernel
def _tail_address(layout: Array, ref: int) -> int:
    """Where a tail value lies, or 0 for a slot that does not exist."""
    slot = (ref - TAIL_REFS) >> 1
    if slot >= layout[TAIL_SLOTS]:
        return 0
    return layout[TAIL_OWN + (ref & 1)] + slot * layout[ROW_BYTES]


@kernel
def _locate(layout: Array, shards: Array, row: int) -> tuple[int, int]:
    """A row's shard and chunk. The shard is -1 unless it is mapped and has that chunk."""
    shard = row >> layout[SHARD_SHIFT]
    chunk = (row - (shard << layout[SHARD_SHIFT])) >> layout[CHUNK_SHIFT]
    if shard >= len(shards) or chunk >= shards[shard, CHUNKS]:
        return -1, 0
    return shard, chunk


@kernel
def _chunk_span(shards: Array, shard: int, chunk: int) -> tuple[int, int]:
    """A chunk's address and size, without its CRC."""
    edge = shards[shard, EDGES] + 8 * chunk
    return shards[shard, ADDRESS] + load64(edge), load64(edge + 8) - load64(edge) - CRC_BYTES


@kernel
def _verify_once(state: int, start: int, size: int) -> bool:
    """Whether an uncompressed chunk is there and intact. Only its first use tests that."""
    if load8(state) == PRESENT and crc32c(start, size) == load32(start + size):
        store8(state, VERIFIED)
    return load8(state) == VERIFIED


@kernel
def _offset_in_chunk(layout: Array, row: int) -> int:
    return (row & ((1 << layout[CHUNK_SHIFT]) - 1)) * layout[ROW_BYTES]


@kernel
def _raw_address(layout: Array, shards: Array, ref: int, verify: bool) -> int:
    """Where a value of an uncompressed array lies, or 0 if it is unmapped or damaged."""
    if ref >= TAIL_REFS:
        return _tail_address(layout, ref)
    row = (ref + 1) >> 1
    shard, chunk = _locate(layout, shards, row)
    if shard < 0:
        return 0
    size = layout[ROW_BYTES] << layout[CHUNK_SHIFT]
    start = shards[shard, ADDRESS] + layout[BODY_START] + chunk * (size + CRC_BYTES)
    if verify and not _verify_once(shards[shard, STATES] + chunk, start, size):
        return 0
    return start + _offset_in_chunk(layout, row)


@kernel
def _stretch_length(layout: Array, refs: Array, at: int, hi: int) -> int:
    """How many refs from `at` on are consecutive rows of one chunk, as in a sequence."""
    ref, count = refs[at], 1
    if at + 1 < hi and refs[at + 1] == ref + 2 and 0 <= ref < TAIL_REFS:
        rows = 1 << layout[CHUNK_SHIFT]
        most = min(hi - at, rows - (((ref + 1) >> 1) & (rows - 1)))
        while count < most and refs[at + count] == ref + 2 * count:
            count += 1
    return count


@kernel
def _fetch_group(layout: Array, shards: Array, refs: Array, at: int, hi: int) -> int:
    """Let the cache misses of the next stretches overlap. Returns where they end."""
    for _ in range(_GROUP):
        count = _stretch_length(layout, refs, at, hi)
        if refs[at] >= 0:
            source = _raw_address(layout, shards, refs[at], False)
            prefetch_span(source, count * layout[ROW_BYTES])
        at += count
        if at == hi:
            break
    return at


@kernel
def copy_raw(layout: Array, shards: Array, refs: Array, out: Array, lo: int, hi: int) -> bool:
    """Fill entries `lo` to `hi` of `out` from an uncompressed array, if all are at hand."""
    size, target = layout[ROW_BYTES], out.ctypes.data
    at = fetched = lo
    while at < hi:
        if fetched <= at:
            fetched = _fetch_group(layout, shards, refs, at, hi)
        ref, count = refs[at], _stretch_length(layout, refs, at, hi)
        if ref < 0:
            memset(target + at * size, size)
        else:
            source = _raw_address(layout, shards, ref, True)
            if source == 0:
                return False
            _copy(target + at * size, source, count * size)
        at += count
    return True


@kernel
def list_stretches(layout: Array, refs: Array, out: Array, stretches: Array, end: int) -> int:
    """Fill in zeros and tail values, and list the rest of `out` in `stretches`, from `end` on.

    Returns the new end, or -1 for a ref outside the tail.
    """
    size, at = layout[ROW_BYTES], 0
    while at < len(refs):
        ref, count = refs[at], _stretch_length(layout, refs, at, len(refs))
        target = out.ctypes.data + at * size
        if ref < 0:
            memset(target, size)
        elif ref < TAIL_REFS:
            stretches[end, ROW] = (ref + 1) >> 1
            stretches[end, COUNT] = count
            stretches[end, TARGET] = target
            end += 1
        elif _tail_address(layout, ref):
            _copy(target, _tail_address(layout, ref), size)
        else:
            return -1
        at += count
    return end


@kernel
def list_lacking(layout: Array, shards: Array, stretches: Array, numbers: Array) -> int:
    """Put in `numbers` the shards that lack a chunk of some sorted stretches, and count them."""
    count = 0
    for row in stretches[:, ROW]:
        shard, chunk = _locate(layout, shards, row)
        is_absent = shard < 0 or load8(shards[shard, STATES] + chunk) == ABSENT
        if is_absent and (count == 0 or numbers[count - 1] != row >> layout[SHARD_SHIFT]):
            numbers[count] = row >> layout[SHARD_SHIFT]
            count += 1
    return count


@kernel
def advise(layout: Array, shards: Array, stretches: Array, madvise: int) -> None:
    """Have the system start reading every chunk, so that the disk works on all at once."""
    previous = -1
    for row in stretches[:, ROW]:
        shard, chunk = _locate(layout, shards, row)
        if shard >= 0 and row >> layout[CHUNK_SHIFT] != previous:
            previous = row >> layout[CHUNK_SHIFT]
            start, size = _chunk_span(shards, shard, chunk)
            slack = start % _PAGE
            call(madvise, start - slack, slack + size + CRC_BYTES, _WILL_NEED, 0, 0, 0)


@kernel
def scatter(layout: Array, chunk: int, stretches: Array, lo: int, hi: int) -> None:
    """Copy stretches `lo` to `hi` out of the decoded chunk at an address."""
    for i in range(lo, hi):
        source = chunk + _offset_in_chunk(layout, stretches[i, ROW])
        _copy(stretches[i, TARGET], source, stretches[i, COUNT] * layout[ROW_BYTES])


@kernel
def _wanted_rows(layout: Array, stretches: Array, first: int) -> int:
    """The rows that stretches want of the chunk of the `first`, as a decoder takes them."""
    shift, wanted = layout[CHUNK_SHIFT], 0
    if shift > 5:
        return -1
    for i in range(first, len(stretches)):
        if stretches[i, ROW] >> shift != stretches[first, ROW] >> shift:
            break
        wanted |= ((1 << stretches[i, COUNT]) - 1) << (stretches[i, ROW] & ((1 << shift) - 1))
    return wanted


@kernel
def decode(
    layout: Array,
    shards: Array,
    stretches: Array,
    buffer: int,
    unpack: int,
    context: int,
) -> tuple[int, int]:
    """Fill sorted stretches. Each chunk is decoded once, into `buffer`, or read in place.

    Returns `DONE` or the row of a damaged chunk, and the number of chunks decoded.
    """
    room, held, plain, decoded = layout[ROW_BYTES] << layout[CHUNK_SHIFT], -1, buffer, 0
    for i in range(len(stretches)):
        row = stretches[i, ROW]
        if row >> layout[CHUNK_SHIFT] != held:
            held = row >> layout[CHUNK_SHIFT]
            shard, chunk = _locate(layout, shards, row)
            if shard < 0:
                return row, decoded
            start, size = _chunk_span(shards, shard, chunk)
            if unpack:
                is_good = crc32c(start, size) == load32(start + size)
                wanted = _wanted_rows(layout, stretches, i)
                if not is_good or call(unpack, context, buffer, room, start, size, wanted) != room:
                    return row, decoded
                decoded += 1
            elif _verify_once(shards[shard, STATES] + chunk, start, size):
                plain = start
            else:
                return row, decoded
        scatter(layout, plain, stretches, i, i + 1)
    return DONE, decoded
