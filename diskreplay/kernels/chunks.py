"""Encoding and decoding chunks: raw, under zstd, or as a delta listing under zstd.

A *listing* has the 4-byte words in which each row differs from the one before: each row's count of
them as uint32, each word's gap from the one before as uint16, the words themselves, and each row's
last bytes that fill no word.
"""

import warnings
from typing import Any

import cython
from cython import cast, cfunc, nogil
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import (
    Bytes,
    Chunk,
    Job,
    Layout,
    Space,
    i64,
)
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcpy, memmove

cnp.import_array()

if not n.has_crc_instruction():
    warnings.warn("this CPU has no CRC-32C instruction, so diskreplay reads slowly", stacklevel=1)

RAW, ZSTD, DELTA = range(3)

_LONGEST_GAP = cython.declare(i64, 0xFFFF)
# Up to this many rows times stretches, a listing's rows are built where they are wanted.
_FEW_ROWS = cython.declare(i64, 256)


_compress = cython.declare(n.Routine)
_decompress = cython.declare(n.Routine)
_new_context = cython.declare(object)
_spare_contexts: tuple[Any, ...] = [], []


def use_zstd(compress: i64, decompress: i64, new_context: Any) -> None:
    """Take the addresses of `ZSTD_compressCCtx` and `ZSTD_decompressDCtx`.

    `new_context(for_decoding)` gives an object whose `address` is a context for one of them.
    """
    global _compress, _decompress, _new_context
    _compress, _decompress = cast(n.Routine, compress), cast(n.Routine, decompress)
    _new_context = new_context
    for spares in _spare_contexts:
        spares.clear()


@cfunc
def _borrow(for_decoding: cython.bint) -> Any:
    spares = _spare_contexts[for_decoding]
    return spares.pop() if spares else _new_context(for_decoding)


@cfunc
@nogil
@cython.exceptval(check=False)
def _zstd(
    routine: n.Routine, space: Space, target: Bytes, room: i64, source: Bytes, size: i64
) -> i64:
    return routine(space.context, target, room, source, size, 3)  # Only compressing takes a level.


@cfunc
@nogil
@cython.exceptval(check=False)
def _list_changes(layout: Layout, chunk: Bytes, listing: Bytes) -> i64:
    """`listing` has room for the chunk twice. Returns its size, or -1 if it would save nothing."""
    rest, before = layout.row_bytes & 3, layout.reference
    gaps, words = listing + 4 * layout.rows, listing + layout.size
    room, total = layout.size - 1 - layout.rows * (4 + rest), 0
    if room < 0:
        return -1
    for row in range(layout.rows):
        start, last, counted = chunk + row * layout.row_bytes, 0, total
        for word in range(layout.row_bytes >> 2):
            value = n.load(start + 4 * word, 4)
            if value != n.load(before + 4 * word, 4) or word - last == _LONGEST_GAP:
                if total == room // 6:
                    return -1
                n.store(gaps + 2 * total, word - last, 2)
                n.store(words + 4 * total, value, 4)
                total, last = total + 1, word
        n.store(listing + 4 * row, total - counted, 4)
        before = start
    memmove(gaps + 2 * total, words, 4 * total)
    for row in range(layout.rows):
        memcpy(gaps + 6 * total + row * rest, chunk + (row + 1) * layout.row_bytes - rest, rest)
    return layout.rows * (4 + rest) + 6 * total


@cfunc
@nogil
@cython.exceptval(check=False)
def _pack(layout: Layout, space: Space, target: Bytes, room: i64, chunk: Bytes) -> i64:
    """Returns the stored size, which is negative if zstd has failed."""
    if layout.kind == 0:
        memcpy(target, chunk, layout.size)
        return layout.size
    listed = _list_changes(layout, chunk, space.listing) if layout.kind == 2 else -1
    if listed < 0:
        return _zstd(_compress, space, target, room, chunk, layout.size)
    stored = _zstd(_compress, space, target, room, space.listing, listed)
    if listed < layout.size // 4:  # It is not worth seeing what zstd alone would give.
        return stored
    plain = _zstd(_compress, space, space.listing, room, chunk, layout.size)
    if plain >= 0 and not 0 <= stored < plain:
        memcpy(target, space.listing, plain)
        return plain
    return stored


@cfunc
@nogil
@cython.exceptval(check=False)
def _apply_changes(
    layout: Layout, listing: Bytes, listed: i64, stretches: n.Stretches, count: i64
) -> cython.bint:
    """Fill some stretches from a listing, if it is a sound one.

    Each wanted row is a copy of the last, brought up to date, so no other row is written.
    """
    size, rest, total, applied = layout.row_bytes, layout.row_bytes & 3, 0, 0
    for row in range(layout.rows if listed >= 4 * layout.rows else 0):
        total += n.load(listing + 4 * row, 4)
    if listed != layout.rows * (4 + rest) + 6 * total:
        return False
    gaps, before = listing + 4 * layout.rows, layout.reference
    words, rests = gaps + 2 * total, gaps + 6 * total
    for row in range(layout.rows):
        for stretch in stretches[:count]:
            offset = row - (stretch.row & (layout.rows - 1))
            if 0 <= offset < stretch.count:
                start = cast(Bytes, stretch.target) + offset * size
                memcpy(start, before, size)
                for earlier in range(applied, row + 1):
                    at: i64 = 0
                    for _ in range(cast(i64, n.load(listing + 4 * earlier, 4))):
                        at += 4 * n.load(gaps, 2)
                        if at + 4 > size:
                            return False
                        memcpy(start + at, words, 4)
                        gaps, words = gaps + 2, words + 4
                memcpy(start + size - rest, rests + row * rest, rest)
                before, applied = start, row + 1
    return True


@cfunc
@nogil
@cython.exceptval(check=False)
def _scatter(layout: Layout, plain: Bytes, stretches: n.Stretches, count: i64) -> cython.void:
    for stretch in stretches[:count]:
        source = plain + (stretch.row & (layout.rows - 1)) * layout.row_bytes
        n.copy_value(cast(Bytes, stretch.target), source, stretch.count * layout.row_bytes)


@cfunc
@nogil
@cython.exceptval(check=False)
def _fill(
    layout: Layout, space: Space, plain: Bytes, size: i64, stretches: n.Stretches, count: i64
) -> cython.bint:
    """From a chunk's rows or its listing."""
    if layout.kind == 2 and 0 < size < layout.size:
        if layout.rows * count <= _FEW_ROWS:
            return _apply_changes(layout, plain, size, stretches, count)
        whole = cython.declare(n.Stretch[1])
        whole[0].row, whole[0].count, whole[0].target = 0, layout.rows, cast(i64, space.listing)
        if not _apply_changes(layout, plain, size, whole, 1):
            return False
        plain, size = space.listing, layout.size
    if size == layout.size:
        _scatter(layout, plain, stretches, count)
    return size == layout.size


@cfunc
@nogil
@cython.exceptval(check=False)
def _unpack(layout: Layout, space: Space, chunk: Chunk, stretches: n.Stretches) -> cython.bint:
    plain, size = cast(Bytes, chunk.address), chunk.size
    if layout.kind != 0:
        plain, size = space.plain, _zstd(_decompress, space, space.plain, layout.size, plain, size)
    if chunk.kept and 0 < size < layout.size // 4:
        _keep(chunk.kept, plain, size)
    return _fill(layout, space, plain, size, stretches, chunk.hi - chunk.lo)


@cfunc
@nogil
@cython.exceptval(check=False)
def _keep(kept: cython.pointer[n.Kept], listing: Bytes, size: i64) -> cython.void:
    """Most of a delta chunk's time goes to zstd. A scan reads a chunk twice at most."""
    kept.reads += 1
    if kept.reads > 2 and kept.budget[0] + size <= kept.budget[1]:
        copy = cast(n.Ints, malloc(8 + size))
        if copy:
            copy[0] = size
            memcpy(copy + 1, listing, size)
            if n.swap_atomically(cython.address(kept.listing), cython.NULL, copy):
                n.add_atomically(kept.budget, size)
            else:
                free(copy)


@cfunc
@nogil
@cython.exceptval(check=False)
def _decode(given: n.Pointer, thread: i64, lo: i64, hi: i64) -> cython.void:
    job = cast(cython.pointer[Job], given)
    layout, space = job.layout, job.spaces[thread]
    for chunk in job.chunks[lo:hi]:
        stretches, count = job.stretches + chunk.lo, chunk.hi - chunk.lo
        listing: n.Ints = chunk.kept.listing if chunk.kept else cython.NULL
        if listing:
            is_sound = _fill(layout, space, cast(Bytes, listing + 1), listing[0], stretches, count)
        else:
            is_sound = n.is_intact(cast(Bytes, chunk.address), chunk.size)
            is_sound = is_sound and _unpack(layout, space, chunk, stretches)
        if not is_sound:
            job.damaged = stretches[0].row


@cython.final
@cython.cclass
class Format:
    """How chunks of some size are stored. `reference` is the row before a delta chunk's first."""

    layout: Layout
    _reference: Any

    def __init__(self, kind: i64, rows: i64, row_bytes: i64, reference: Any = None) -> None:
        first = cython.NULL if reference is None else n.bytes_of(reference)
        self.layout = Layout(kind, rows, row_bytes, rows * row_bytes, first)
        self._reference = reference

    @property
    def has_listings(self) -> cython.bint:
        return self.layout.kind == 2

    @property
    def room(self) -> i64:
        """The most that a stored chunk takes, with its CRC."""
        return self.layout.size + self.layout.size // 128 + 128

    def encode(self, chunks: cnp.ndarray, body: cnp.ndarray) -> Any:
        """Fill `body` with the chunks, each followed by its CRC, and return their sizes.

        It is one call for all, as taking the GIL back after each would stall behind the trainer.
        """
        count, layout = len(chunks), self.layout
        result = n.new_array(count, cnp.NPY_INT64)
        kept: list[Any] = []
        sizes, source, end = n.ints(result), n.bytes_of(chunks), n.bytes_of(body)
        room: i64 = self.room - n.CRC_BYTES
        space, size = self._space(False, kept), 0
        thread = n.release_gil(True)
        for i in range(count):
            size = _pack(layout, space, end, room, source + i * layout.size)
            if size < 0:
                break
            n.store(end + size, n.crc32c(end, size), n.CRC_BYTES)
            sizes[i], end = size + n.CRC_BYTES, end + size + n.CRC_BYTES
        n.restore_gil(thread)
        _spare_contexts[False].extend(kept[::2])
        if size < 0:
            raise MemoryError("zstd could not compress a chunk")
        return result

    def decode(self, stored: bytes, out: cnp.ndarray) -> cython.bint:
        """Fill a whole chunk from its bytes, without their CRC. False if they are no such chunk."""
        kept: list[Any] = []
        whole, space = cython.declare(n.Stretch[1]), self._space(True, kept)
        whole[0].row, whole[0].count, whole[0].target = (
            0,
            self.layout.rows,
            cast(i64, n.bytes_of(out)),
        )
        chunk = Chunk(cast(i64, cast(Bytes, stored)), len(stored), 0, 1, cython.NULL)
        is_sound = _unpack(self.layout, space, chunk, whole)
        _spare_contexts[True].extend(kept[::2])
        return is_sound

    def scatter(self, plain: cnp.ndarray, stretches: cnp.ndarray) -> None:
        """Fill some stretches from a decoded chunk."""
        _scatter(
            self.layout, n.bytes_of(plain), cast(n.Stretches, n.ints(stretches)), len(stretches)
        )

    def decoding(self, chunks: Any, stretches: Any, pinned: Any, threads: i64) -> Any:
        return Decoding(self, chunks, stretches, pinned, threads)

    @cfunc
    def _space(self, for_decoding: cython.bint, kept: list[Any]) -> Space:
        """`kept` gains its context and its memory."""
        if self.layout.kind == 0:
            return Space(0, cython.NULL, cython.NULL)
        size = self.layout.size
        kept += _borrow(for_decoding), n.new_array(size * self.layout.kind + 256, cnp.NPY_UINT8)
        memory = n.bytes_of(kept[-1])
        return Space(kept[-2].address, memory, memory + size * for_decoding)


@cython.final
@cython.cclass
class Decoding:
    """Chunks to be decoded into a batch. It keeps their maps and the batch, and needs no lock."""

    size = cython.declare(i64, visibility="readonly")
    _format: Format
    _arrays: tuple[Any, ...]
    _threads: i64

    def __init__(
        self, form: Format, chunks: Any, stretches: Any, pinned: Any, threads: i64
    ) -> None:
        self.size, self._format = len(chunks) * form.layout.size, form
        self._arrays = chunks, stretches, pinned
        self._threads = max(min(threads, self.size >> 19, len(chunks), n.MOST_THREADS), 1)

    def run(self) -> i64:
        """Returns a row of a damaged chunk, or -1."""
        kept: list[Any] = []
        job, count = cython.declare(Job), len(self._arrays[0])
        job.layout, job.damaged = self._format.layout, -1
        job.chunks = cast(n.Chunks, n.ints(self._arrays[0]))
        job.stretches = cast(n.Stretches, n.ints(self._arrays[1]))
        for helper in range(self._threads):
            job.spaces[helper] = self._format._space(True, kept)  # noqa: SLF001
        thread = n.release_gil(self.size > 1 << 16)
        n.in_parallel(_decode, cython.address(job), count, self._threads)
        n.restore_gil(thread)
        _spare_contexts[True].extend(kept[::2])
        return job.damaged
