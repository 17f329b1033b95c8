"""Kernels that copy rows out of mapped shards and the tail.

A *ref* names a value: twice the step's row, plus one for its `next_obs`; -1 asks for zeros.
A kernel returns `DONE`, `UNMAPPED`, or the number of a row whose chunk is damaged.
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

DONE, UNMAPPED = -1, -2
TAIL_REFS = 2 * TAIL

# The entries of an array's `layout`.
ROW_BYTES, CHUNK_SHIFT, SHARD_SHIFT, BODY_START, TAIL_SLOTS, TAIL_OWN, TAIL_NEXT = range(7)
# The columns of its table of `shards`. CHECKED points to one byte for each chunk.
ADDRESS, END, CHUNKS, CHECKED = range(4)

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
    entry = shards[shard, ADDRESS] + 16 * chunk
    return shards[shard, ADDRESS] + load64(entry), load64(entry + 8) - CRC_BYTES


@kernel
def advise(layout: Array, shards: Array, refs: Array, madvise: int) -> int:
    """Have the system start reading every chunk, so that the disk works on all at once."""
    previous = -1
    for ref in refs:
        row = (ref + 1) >> 1
        if 0 <= ref < TAIL_REFS and row >> layout[CHUNK_SHIFT] != previous:
            previous = row >> layout[CHUNK_SHIFT]
            shard, chunk = _locate(layout, shards, row)
            if shard < 0:
                return UNMAPPED
            start, size = _chunk_span(shards, shard, chunk)
            slack = start % _PAGE
            call(madvise, start - slack, slack + size + CRC_BYTES, _WILL_NEED, 0, 0, 0)
    return DONE


@kernel
def _raw_address(layout: Array, shards: Array, ref: int, check: bool) -> int:
    """Where a value of an uncompressed array lies: 0 if it is unmapped, -1 if damaged."""
    if ref >= TAIL_REFS:
        return _tail_address(layout, ref)
    row = (ref + 1) >> 1
    shard, chunk = _locate(layout, shards, row)
    if shard < 0:
        return 0
    size = layout[ROW_BYTES] << layout[CHUNK_SHIFT]
    start = shards[shard, ADDRESS] + layout[BODY_START] + chunk * (size + CRC_BYTES)
    if check and not load8(shards[shard, CHECKED] + chunk):
        if crc32c(start, size) != load32(start + size):
            return -1
        store8(shards[shard, CHECKED] + chunk, 1)
    return start + (row & ((1 << layout[CHUNK_SHIFT]) - 1)) * layout[ROW_BYTES]


@kernel
def _run_length(layout: Array, refs: Array, at: int, hi: int) -> int:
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
    """Let the cache misses of the next runs overlap. Returns where they end."""
    for _ in range(_GROUP):
        count = _run_length(layout, refs, at, hi)
        if refs[at] >= 0:
            source = _raw_address(layout, shards, refs[at], False)
            prefetch_span(source, count * layout[ROW_BYTES])
        at += count
        if at == hi:
            break
    return at


@kernel
def copy_raw(layout: Array, shards: Array, refs: Array, out: Array, lo: int, hi: int) -> int:
    """Fill entries `lo` to `hi` of `out` from an uncompressed array.

    A chunk's checksum is tested the first time that the chunk is touched.
    """
    size, target = layout[ROW_BYTES], out.ctypes.data
    at = fetched = lo
    while at < hi:
        if fetched <= at:
            fetched = _fetch_group(layout, shards, refs, at, hi)
        ref, count = refs[at], _run_length(layout, refs, at, hi)
        if ref < 0:
            memset(target + at * size, size)
        else:
            source = _raw_address(layout, shards, ref, True)
            if source <= 0:
                return UNMAPPED if source == 0 else (ref + 1) >> 1
            _copy(target + at * size, source, count * size)
        at += count
    return DONE


@kernel
def decode(
    layout: Array,
    shards: Array,
    refs: Array,
    order: Array,
    first: Array,
    second: Array,
    decompress: int,
    context: int,
    chunk_buffer: Array,
    decoded: Array,
) -> int:
    """Fill the entries in `order`, which sorts refs by row, from a zstd array.

    `refs` lists the entries of `first` and then those of `second`. Each chunk is decoded once,
    into a buffer that stays in the CPU's cache, and counted in `decoded[0]`.
    """
    size, held = layout[ROW_BYTES], -1
    chunk_bytes, buffer = size << layout[CHUNK_SHIFT], chunk_buffer.ctypes.data
    for i in order:
        ref, offset = refs[i], i * size
        in_first = offset < len(first)
        target = (
            first.ctypes.data + offset if in_first else second.ctypes.data + offset - len(first)
        )
        if ref < 0:
            memset(target, size)
            continue
        if ref >= TAIL_REFS:
            if _tail_address(layout, ref) == 0:
                return UNMAPPED
            _copy(target, _tail_address(layout, ref), size)
            continue
        row = (ref + 1) >> 1
        if row >> layout[CHUNK_SHIFT] != held:
            shard, chunk = _locate(layout, shards, row)
            if shard < 0:
                return UNMAPPED
            start, stored = _chunk_span(shards, shard, chunk)
            if start < shards[shard, ADDRESS] or not 0 < stored <= shards[shard, END] - start - 4:
                return row
            if crc32c(start, stored) != load32(start + stored):
                return row
            if call(decompress, context, buffer, chunk_bytes, start, stored, 0) != chunk_bytes:
                return row
            held = row >> layout[CHUNK_SHIFT]
            decoded[0] += 1
        _copy(target, buffer + (row - (held << layout[CHUNK_SHIFT])) * size, size)
    return DONE


@kernel
def scatter(source: int, rows: Array, out: Array, entries: Array) -> None:
    """Copy some rows of the array at `source` to those entries of `out`."""
    size = out.shape[1]
    for i in range(len(rows)):
        _copy(out.ctypes.data + entries[i] * size, source + rows[i] * size, size)
