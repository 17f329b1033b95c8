"""Copying rows out of the tail and the mapped shards, by the refs of kernels/plans.py."""

from typing import Any

import cython
from cython import cast, cfunc, nogil
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import (
    Bytes,
    Copy,
    Ints,
    Shard,
    i64,
)
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memset
from cython.cimports.posix.resource import RUSAGE_SELF, getrusage, rusage

cnp.import_array()

# The least work that is worth another thread, or letting go of the store's lock.
PIECE_BYTES = 2**20

_PIECE = cython.declare(i64, PIECE_BYTES)
_TAIL_REFS = cython.declare(i64, 2 * n.TAIL)
# The states of a chunk. An uncompressed one is verified only at its first use.
_ABSENT = cython.declare(i64, 0)
_PRESENT = cython.declare(i64, 1)
_VERIFIED = cython.declare(i64, 2)
# Waiting for a page, 8 blocks, takes about as long as advice on 64 rows.
_REFS_A_BLOCK = cython.declare(i64, 8)
# Asking the system costs a tenth of a small read, so warm ones ask only after this many refs.
_REFS_A_LOOK = cython.declare(i64, 1 << 14)


_spare_blocks: list[Any] = []


@cython.final
@cython.cclass
class _Loan:
    """The base of every array over a block. When the last of them is gone, the block is spare."""

    block: Any

    def __del__(self) -> None:
        if _spare_blocks is not None:
            _spare_blocks.append(self.block)
            if len(_spare_blocks) > 4:
                _spare_blocks.pop(0)


@cython.ccall
def new_values(refs: cnp.ndarray, shape: tuple[Any, ...], dtype: cnp.dtype) -> Any:
    """Room for a value at each ref. Fresh pages cost a fault each, so large blocks are reused."""
    dims, outer = cython.declare(cnp.npy_intp[32]), cnp.PyArray_NDIM(refs)
    size: i64 = dtype.itemsize
    for axis in range(outer + len(shape)):
        dims[axis] = cnp.PyArray_DIM(refs, axis) if axis < outer else shape[axis - outer]
        size *= dims[axis]
    if not 1 << 18 <= size <= 1 << 24:
        return cnp.PyArray_EMPTY(outer + len(shape), dims, dtype.num, 0)
    loan = _Loan()
    # The search allocates nothing, so no collection or other thread can change the list meanwhile.
    for at in range(len(_spare_blocks)):
        if n.size_of(_spare_blocks[at]) == size:
            loan.block = _spare_blocks.pop(at)
            break
    else:
        loan.block = n.new_array(size, cnp.NPY_UINT8)
    result = cnp.PyArray_SimpleNewFromData(
        outer + len(shape), dims, dtype.num, n.bytes_of(loan.block)
    )
    cnp.set_array_base(result, loan)
    return result


@cython.final
@cython.no_gc
@cython.cclass
class _Listings:
    """Those that are kept of one shard's chunks. They last as long as its map."""

    entries: cython.pointer[n.Kept]
    _count: i64
    _arrays: tuple[Any, ...]

    def __init__(self, count: i64, budget: cnp.ndarray) -> None:
        self._arrays = n.new_array(3 * count, cnp.NPY_INT64), budget
        self.entries, self._count = cast(cython.pointer[n.Kept], n.ints(self._arrays[0])), count
        for i in range(count):
            self.entries[i] = n.Kept(cython.NULL, n.ints(budget), 0)
        n.add_atomically(n.ints(budget), count * cython.sizeof(n.Kept))

    def __dealloc__(self) -> None:
        for kept in self.entries[: self._count]:
            size: i64 = cython.sizeof(n.Kept) + (kept.listing[0] if kept.listing else 0)
            n.add_atomically(kept.budget, -size)
            free(kept.listing)


@cython.cclass
class Column:
    """Where the rows of one array lie. `tail` is its columns there: its own, and its `next_obs`'s.

    `format` is the compiled codec of its chunks, if they have one. With a `budget`, they are delta
    chunks whose listings are kept.
    """

    format = cython.declare(object, visibility="readonly")
    _row_bytes: i64
    _chunk_shift: i64
    _shard_shift: i64
    _is_raw: cython.bint
    _tail: tuple[Any, ...]
    _tail_slots: i64
    _tail_rows: Bytes[2]
    _table: cnp.ndarray
    _shards: cython.pointer[Shard]
    _shard_count: i64
    _owners: dict[Any, Any]  # What each mapped shard's entry points into.
    _budget: Any

    def __init__(self, spec: Any, tail: Any, budget: Any) -> None:
        self._budget = budget
        self._row_bytes, self._is_raw = spec.row_bytes, not spec.codec.compresses
        self._chunk_shift = spec.chunk_rows.bit_length() - 1
        self._shard_shift = spec.shard_rows.bit_length() - 1
        self.format, self._tail, self._owners = spec.format, tuple(tail), {}
        if tail:
            self._tail_slots = len(tail[0])
            self._tail_rows[0], self._tail_rows[1] = n.bytes_of(tail[0]), n.bytes_of(tail[-1])

    def point_at(self, number: i64, content: Any, edges: Any, bounds: Any) -> None:
        """Read a shard from this map, in which the chunks within some `bounds` are present."""
        if number >= self._shard_count:
            count = number + number // 8 + 64
            table = n.new_array(count * cython.sizeof(Shard), cnp.NPY_UINT8)
            table.fill(0)
            if self._table is not None:
                table[: len(self._table)] = self._table
            self._table, self._shard_count = table, count
            self._shards = cast(cython.pointer[Shard], n.bytes_of(table))
        states, bounds = n.new_array(len(edges) - 1, cnp.NPY_UINT8), n.as_ints(bounds)
        shard = Shard(n.bytes_of(content), len(states), n.ints(edges), n.bytes_of(states))
        bound, last = n.ints(bounds), n.ints(bounds) + n.size_of(bounds)
        for chunk in range(shard.chunks):
            while bound < last and bound[1] < shard.edges[chunk + 1]:
                bound += 2
            shard.states[chunk] = bound < last and bound[0] <= shard.edges[chunk]
        self._owners[number] = [content, edges, states, None]
        self._shards[number] = shard

    def forget(self, number: i64) -> None:
        if number < self._shard_count:
            self._shards[number].chunks = 0
            self._owners.pop(number, None)

    @cython.ccall
    def copy(self, refs: cnp.ndarray, out: cnp.ndarray, threads: i64) -> cython.bint:
        """Fill `out` from an uncompressed array. False if a row is unmapped or damaged."""
        job = Copy(cast(n.Pointer, self), n.ints(refs), n.bytes_of(out), False)
        count = n.size_of(refs)
        threads = min(count * self._row_bytes // _PIECE, threads)
        thread = n.release_gil(threads > 0)
        n.in_parallel(_copy_rows, cython.address(job), count, threads)
        n.restore_gil(thread)
        return not job.has_failed

    def stretches(self, wants: list[Any]) -> Any:
        """For pairs of refs and their room: fills in zeros and the tail, and lists the rest by row.

        None if a ref points outside the tail.
        """
        result = n.new_array(3 * sum([want[0].size for want in wants]), cnp.NPY_INT64)
        out, count, size = cast(n.Stretches, n.ints(result)), 0, self._row_bytes
        for refs, room in wants:
            ref, target = n.ints(refs), n.bytes_of(room)
            for i in range(n.size_of(refs)):
                if i and self._goes_on(ref[i - 1], ref[i]):
                    out[count - 1].count += 1
                elif 0 <= ref[i] < _TAIL_REFS:
                    out[count].row, out[count].count = (ref[i] + 1) >> 1, 1
                    out[count].target, count = cast(i64, target + i * size), count + 1
                elif ref[i] < 0:
                    memset(target + i * size, 0, size)
                elif self._in_tail(ref[i]):
                    n.copy_value(target + i * size, self._in_tail(ref[i]), size)
                else:
                    return None
        listed = result[: 3 * count].reshape(count, 3)
        return listed.take(listed[:, 0].argsort(), 0)

    def lacking(self, stretches: cnp.ndarray) -> list[Any]:
        """The shards in which some of these sorted stretches are not mapped."""
        numbers: list[Any] = []
        last: i64 = -1
        for stretch in cast(n.Stretches, n.ints(stretches))[: len(stretches)]:
            if stretch.row >> self._shard_shift != last and not self._shard_with(stretch.row):
                last = stretch.row >> self._shard_shift
                numbers.append(last)
        return numbers

    def chunks(self, stretches: cnp.ndarray) -> Any:
        """A `Chunk` for each that some sorted stretches lie in, and the maps that those point into.

        None if one is not mapped.
        """
        result, maps = n.new_array(5 * len(stretches), cnp.NPY_INT64), []
        out, stretch, count = (
            cast(n.Chunks, n.ints(result)),
            cast(n.Stretches, n.ints(stretches)),
            0,
        )
        kept: cython.pointer[n.Kept] = cython.NULL
        for i in range(len(stretches)):
            row = stretch[i].row
            if not i or row >> self._chunk_shift != stretch[i - 1].row >> self._chunk_shift:
                shard = self._shard_with(row)
                if not shard:
                    return None
                if not i or row >> self._shard_shift != stretch[i - 1].row >> self._shard_shift:
                    maps.append(self._owners[row >> self._shard_shift])
                    kept = self._listings(maps[-1], shard.chunks)
                out[count].kept = kept + self._chunk_of(row) if kept else cython.NULL
                edge = shard.edges + self._chunk_of(row)
                out[count].address, out[count].lo = cast(i64, shard.content + edge[0]), i
                out[count].size, count = edge[1] - edge[0] - n.CRC_BYTES, count + 1
            out[count - 1].hi = i + 1
        return result[: 5 * count].reshape(count, 5), maps

    @cfunc
    def fetch_first(self, refs: cnp.ndarray) -> Any:
        """Start on the first rows, so that the misses of all the fields overlap."""
        size = self._row_bytes
        for ref in n.ints(refs)[: min(n.size_of(refs), 32) if self._is_raw and size < 256 else 0]:
            if ref >= 0:
                n.prefetch_span(self._address(ref), size)

    @cfunc
    def _listings(self, owners: list[Any], chunks: i64) -> cython.pointer[n.Kept]:
        """A shard's table of them, which is made only while the budget has room."""
        budget = self._budget
        if owners[3] is None and budget is not None and n.ints(budget)[0] < n.ints(budget)[1]:
            owners[3] = _Listings(chunks, budget)
        return cython.NULL if owners[3] is None else cast(_Listings, owners[3]).entries

    @cython.final
    @cython.inline
    @cfunc
    @nogil
    @cython.exceptval(check=False)
    def _chunk_of(self, row: i64) -> i64:
        return (row & ((1 << self._shard_shift) - 1)) >> self._chunk_shift

    @cython.final
    @cython.inline
    @cfunc
    @nogil
    @cython.exceptval(check=False)
    def _shard_with(self, row: i64) -> cython.pointer[Shard]:
        """A row's shard, if that is mapped with the row's chunk."""
        if row >> self._shard_shift >= self._shard_count:
            return cython.NULL
        shard, chunk = self._shards + (row >> self._shard_shift), self._chunk_of(row)
        return shard if chunk < shard.chunks and shard.states[chunk] != _ABSENT else cython.NULL

    @cython.final
    @cython.inline
    @cfunc
    @nogil
    @cython.exceptval(check=False)
    def _goes_on(self, before: i64, ref: i64) -> cython.bint:
        """Whether a stored ref's row is the one after another's, in the same chunk."""
        row = (ref + 1) >> 1
        is_next: cython.bint = before >= 0 and ref < _TAIL_REFS and row == ((before + 1) >> 1) + 1
        return is_next and row & ((1 << self._chunk_shift) - 1) != 0

    @cython.final
    @cython.inline
    @cfunc
    @nogil
    @cython.exceptval(check=False)
    def _in_tail(self, ref: i64) -> Bytes:
        slot = (ref - _TAIL_REFS) >> 1
        if slot >= self._tail_slots:
            return cython.NULL
        return self._tail_rows[ref & 1] + slot * self._row_bytes

    @cython.final
    @cython.inline
    @cfunc
    @nogil
    @cython.exceptval(check=False)
    def _address(self, ref: i64) -> Bytes:
        """Where a value of an uncompressed array lies, unless it is unmapped or damaged."""
        if ref >= _TAIL_REFS:
            return self._in_tail(ref)
        row = (ref + 1) >> 1
        shard, chunk = self._shard_with(row), self._chunk_of(row)
        if not shard:
            return cython.NULL
        size = self._row_bytes << self._chunk_shift
        start = shard.content + shard.edges[0] + chunk * (size + n.CRC_BYTES)
        if shard.states[chunk] == _PRESENT:
            if not n.is_intact(start, size):
                return cython.NULL
            shard.states[chunk] = _VERIFIED
        return start + (row & ((1 << self._chunk_shift) - 1)) * self._row_bytes

    @cfunc
    @nogil
    @cython.exceptval(check=False)
    def _copy_rows(self, refs: Ints, target: Bytes, lo: i64, hi: i64) -> cython.bint:
        """Some stretches at a time are first located and prefetched, so that misses overlap."""
        size, group = self._row_bytes, cython.declare(n.Stretch[64])
        while lo < hi:
            count = 0
            while lo < hi and count < 64:
                first, source = lo, self._address(refs[lo]) if refs[lo] >= 0 else cython.NULL
                if refs[lo] >= 0 and not source:
                    return False
                lo += 1
                while lo < hi and self._goes_on(refs[lo - 1], refs[lo]):
                    lo += 1
                group[count].row, group[count].count = first, lo - first
                group[count].target, count = cast(i64, source), count + 1
                n.prefetch_span(source, (lo - first) * size)
            for each in group[:count]:
                if each.target:
                    n.copy_value(
                        target + each.row * size, cast(Bytes, each.target), each.count * size
                    )
                else:
                    memset(target + each.row * size, 0, size)
        return True


@cfunc
@nogil
@cython.exceptval(check=False)
def _copy_rows(given: n.Pointer, thread: i64, lo: i64, hi: i64) -> cython.void:
    job = cast(cython.pointer[Copy], given)
    if not cast(Column, job.column)._copy_rows(job.refs, job.target, lo, hi):  # noqa: SLF001
        job.has_failed = True


@cython.cclass
class Gatherer:
    """The part of a `RowReader` that a warm read runs.

    Attributes:
        at_hand: the column, shape and dtype of each field that needs no Python to be read.
        postponed: if it is a list, long decodings go there, for the caller to run.
        is_cold: whether reads are reaching the disk. Advice costs a system call for each chunk, so
            it is given only then.
    """

    at_hand = cython.declare(dict, visibility="public")
    postponed = cython.declare(object, visibility="public")
    is_cold = cython.declare(cython.bint, visibility="readonly")
    threads = cython.declare(i64, visibility="readonly")
    chunks_decoded = cython.declare(i64, visibility="public")
    _blocks_read: i64
    _refs_read: i64

    def __init__(self, threads: i64) -> None:
        self.at_hand, self.is_cold, self.threads = {}, True, threads

    def read(self, refs: dict[Any, Any], needed_at_once: Any = ()) -> Any:
        """Each field's values, shaped like its refs."""
        result = self.read_at_hand(refs, needed_at_once)
        if result is None:
            result = cast(object, self).read_slowly(refs, False, needed_at_once)
            self._watch_disk(refs, 0)
        return result

    def read_at_hand(self, refs: dict[Any, Any], needed_at_once: Any) -> Any:
        """As `read`, or None if that needs Python."""
        result = None if self.is_cold else self._read_at_hand(refs, needed_at_once)
        if result is not None:
            self._watch_disk(refs, _REFS_A_LOOK)
        return result

    def copies_all(self, names: list[Any]) -> cython.bint:
        """Whether these fields are at hand, and uncompressed."""
        for name in names:
            entry = self.at_hand.get(name)
            if entry is None or not cast(Column, entry[0])._is_raw:  # noqa: SLF001
                return False
        return not self.is_cold

    @cfunc
    def _watch_disk(self, refs: dict[Any, Any], least: i64) -> Any:
        for chosen in refs.values():
            self._refs_read += n.size_of(chosen)
        if self._refs_read < least:
            return
        usage = cython.declare(rusage)
        getrusage(RUSAGE_SELF, cython.address(usage))
        self.is_cold = (usage.ru_inblock - self._blocks_read) * _REFS_A_BLOCK > self._refs_read
        self._blocks_read, self._refs_read = usage.ru_inblock, 0

    @cfunc
    def _read_at_hand(self, refs: dict[Any, Any], needed_at_once: Any) -> Any:
        """None if anything must first be mapped, or is damaged."""
        result = {}
        packed: dict[Any, Any] = {}
        column: Column
        for name, chosen in refs.items():
            if name not in self.at_hand:
                return None
            cast(Column, self.at_hand[name][0]).fetch_first(chosen)
        for name, chosen in refs.items():
            entry = self.at_hand[name]
            column = entry[0]
            out = result[name] = new_values(chosen, entry[1], entry[2])
            if not column._is_raw:  # noqa: SLF001
                packed.setdefault(column, []).append((chosen, out))
            elif not Column.copy(column, chosen, out, self.threads):
                return None
        later = []
        for column, wants in packed.items():
            stretches = column.stretches(wants)
            found = None if stretches is None else column.chunks(stretches)
            if found is None:
                return None
            decoding = column.format.decoding(found[0], stretches, (found[1], wants), self.threads)
            self.chunks_decoded += len(found[0])
            is_needed = any([result[name] is want[1] for name in needed_at_once for want in wants])
            if self.postponed is not None and decoding.size >= _PIECE and not is_needed:
                later.append(decoding)
            elif decoding.run() >= 0:
                return None
        if later:
            self.postponed += later
        return result
