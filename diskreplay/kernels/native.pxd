# What all kernels share: the index's records, a view of a table, and the random generator.

cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy
from posix.mman cimport MADV_WILLNEED, madvise
from posix.unistd cimport _SC_PAGESIZE, sysconf

ctypedef int64_t i64
ctypedef uint64_t u64
ctypedef uint8_t u8
ctypedef int64_t* Ints
ctypedef int32_t* Int32s
ctypedef uint32_t* UInt32s
ctypedef uint64_t* Words
ctypedef uint8_t* Bytes
ctypedef double* Floats
ctypedef void* Pointer
ctypedef i64 (*Routine)(i64 context, Bytes target, i64 room, Bytes source, i64 size, int level) noexcept nogil

cdef extern from "native.h" nogil:
    enum: MOST_THREADS
    ctypedef void (*Work)(void* job, i64 thread, i64 lo, i64 hi) noexcept nogil
    void require(bint holds)
    void prefetch(const void* address)
    bint has_crc_instruction()
    u64 load(const void* source, size_t size)
    void store(void* target, u64 value, size_t size)
    void transpose_square(const u8* source, i64 source_step, u8* target, i64 target_step)
    uint32_t crc32c(const u8* content, i64 size)
    i64 add_atomically "__sync_add_and_fetch"(i64* total, i64 change)
    bint swap_atomically "__sync_bool_compare_and_swap"(Ints* place, Ints old, Ints new)
    void in_parallel(Work work, void* job, i64 count, i64 threads)

cdef extern from "<signal.h>" nogil:
    ctypedef struct Action "struct sigaction":
        void* sa_handler
        int sa_flags
    int sigaction(int number, const Action* new, Action* old)

cdef extern from "sched.h" nogil:
    int sched_yield()

cdef extern from "Python.h":
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)
    bint PyGC_Disable()
    bint PyGC_Enable()

# These are part of the stored format, and index/records.py describes them.
cdef enum:
    LIVE = 1, FIRST = 2, LAST = 4, TERMINAL = 8, GAP_BEFORE = 16, GAP_AFTER = 32
cdef enum:
    OPEN, TERMINATED, TRUNCATED, CUT
cdef extern from *:
    """#define TAIL ((int64_t)1 << 60)"""
    const i64 TAIL

cdef packed struct Step:
    i64 id, row, episode
    int32_t before, after
    u8 flags

cdef packed struct Episode:
    i64 id, key, length
    int32_t live, first, stream
    u8 ended

cdef packed struct Stream:
    i64 episode
    u64 digest
    int32_t last
    u8 ended, gap, turned_away, awaits_reset

cdef struct Counters:
    i64 end, limit, head, live, episodes, live_episodes, next_id, next_episode
    i64 offered, threshold, added, evicted, uses_at_eviction, deleted, sampled

# Arrays

cdef inline Bytes bytes_of(cnp.ndarray array) except NULL:
    if array is None or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise TypeError("a kernel takes contiguous arrays")
    return <Bytes>cnp.PyArray_DATA(array)

cdef inline Bytes items_of(cnp.ndarray array, i64 item_bytes) except NULL:
    cdef Bytes first = bytes_of(array)
    if cnp.PyArray_ITEMSIZE(array) != item_bytes:
        raise TypeError(f"a kernel takes items of {item_bytes} bytes, not {array.dtype}")
    return first

cdef inline Ints ints(cnp.ndarray array) except NULL:
    return <Ints>items_of(array, 8)

cdef inline Words words(cnp.ndarray array) except NULL:
    return <Words>items_of(array, 8)

cdef inline Floats floats(cnp.ndarray array) except NULL:
    return <Floats>items_of(array, 8)

cdef inline Int32s int32s(cnp.ndarray array) except NULL:
    return <Int32s>items_of(array, 4)

cdef inline cnp.ndarray as_ints(given):
    """Contiguous int64, copied only if need be."""
    return cnp.PyArray_FROM_OTF(given, cnp.NPY_INT64, cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_FORCECAST)

cdef inline i64 size_of(cnp.ndarray array) noexcept:
    return cnp.PyArray_SIZE(array)

cdef inline cnp.ndarray new_array(i64 count, int kind):
    cdef cnp.npy_intp length = count
    return cnp.PyArray_EMPTY(1, &length, kind, 0)

cdef inline cnp.ndarray new_like(cnp.ndarray array, int kind):
    return cnp.PyArray_EMPTY(cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), kind, 0)

cdef inline void copy_value(Bytes target, const u8* source, i64 size) noexcept nogil:
    if size == 4:
        memcpy(target, source, 4)
    elif size == 1:
        target[0] = source[0]
    elif size == 8:
        memcpy(target, source, 8)
    else:
        memcpy(target, source, size)

cdef inline void prefetch_span(const u8* start, i64 size) noexcept nogil:
    """Fetch a span's first lines and its last. The CPU sees a longer one coming by itself."""
    cdef i64 offset
    for offset in range(0, min(size, 4096), 64):
        prefetch(start + offset)
    prefetch(start + size - 1)

cdef inline void read_soon(Bytes start, i64 size) noexcept nogil:
    """Have the system start to read part of a mapped file."""
    cdef i64 slack = <i64>start % sysconf(_SC_PAGESIZE)
    if size > 0:
        madvise(start - slack, slack + size, MADV_WILLNEED)

# A read lists *stretches*: consecutive rows of one chunk, and the address that they go to.

cdef struct Stretch:
    i64 row, count, target

# A delta chunk's listing in RAM, after its size. `budget` is the bytes that all have, and may have.
cdef struct Kept:
    Ints listing, budget
    i64 reads

cdef struct Chunk:  # Its stored bytes, less their CRC, and the stretches `lo` to `hi` that it fills.
    i64 address, size, lo, hi
    Kept* kept

ctypedef Stretch* Stretches
ctypedef Chunk* Chunks
ctypedef Step* StepPointer
ctypedef Episode* EpisodePointer
ctypedef Counters* CountersPointer

cdef enum:
    CRC_BYTES = 4

cdef inline bint is_intact(const u8* start, i64 size) noexcept nogil:
    return crc32c(start, size) == load(start + size, CRC_BYTES)

cdef struct Reach:
    i64 back, ahead
    bint full, across
    i64 members

cdef struct Line:  # What a segment's label says of a step.
    i64 id, row, episode, stream, previous, flags, ended

# An episode's id, its oldest and newest positions, and its entries and their room in a list.
cdef struct Roster:
    i64 episode, first, last, start, stop, end

cdef struct Span:
    i64 first, size, end

# `edges` has each chunk's offset, and the last one's end.
cdef struct Shard:
    Bytes content
    i64 chunks
    Ints edges
    Bytes states

cdef struct Copy:
    Pointer column
    Ints refs
    Bytes target
    bint has_failed

# What one thread works in.
cdef struct Space:
    i64 context
    Bytes plain, listing

cdef struct Layout:
    i64 kind, rows, row_bytes, size
    Bytes reference

cdef struct Job:
    Layout layout
    Chunks chunks
    Stretches stretches
    Space spaces[8]
    i64 damaged

# Taking the GIL back can wait for milliseconds, so only long work lets go of it.

cdef inline PyThreadState* release_gil(bint is_long) noexcept:
    return PyEval_SaveThread() if is_long else NULL

cdef inline void restore_gil(PyThreadState* state) noexcept:
    if state != NULL:
        PyEval_RestoreThread(state)

# Tables

cdef enum:
    LOADED, ABSENT, WANTED
cdef enum:
    MARK_BLOCK_SHIFT = 9

# Of a `Table`. It is good until Python code next runs. `data` and `pages` point to where position 0
# would be, but exist only from `base` to `room`. The dropped record at `base` stands for all below.
cdef struct View:
    Bytes data, pages, marks
    i64 base, start, count, room, marks_base, marks_size, record_bytes
    int shift
    bint has_absent

cdef inline View view_of(table) except *:
    dirty = table.changes.dirty
    cdef cnp.ndarray data = table.data, marks = dirty.bits
    cdef i64 base = table.base, size = table.record_bytes
    cdef int shift = table.shift
    return View(
        bytes_of(data) - base * size, bytes_of(table.pages) - (base >> shift), bytes_of(marks),
        base, table.start, table.count, base + cnp.PyArray_DIM(data, 0),
        dirty.base, size_of(marks), size, shift, table.absent > 0,
    )

cdef inline i64 within(View table, i64 at) noexcept nogil:
    require(0 <= at < table.room and table.pages[max(at, table.base) >> table.shift] == LOADED)
    return max(at, table.base)

cdef inline Bytes record_at(View table, i64 at) noexcept nogil:
    return table.data + within(table, at) * table.record_bytes

cdef inline Step* step_at(View table, i64 at) noexcept nogil:
    return <Step*>table.data + within(table, at)

cdef inline Episode* episode_at(View table, i64 at) noexcept nogil:
    return <Episode*>record_at(table, at)

cdef inline Stream* stream_at(View table, i64 at) noexcept nogil:
    return <Stream*>record_at(table, at)

cdef inline UInt32s count_at(View table, i64 at) noexcept nogil:
    return <UInt32s>record_at(table, at)

cdef inline void mark_bit(Bytes bits, i64 size, i64 at) noexcept nogil:
    require(0 <= at and (at >> 3) + (at >> MARK_BLOCK_SHIFT) < size - 1)
    bits[at >> 3] |= 1 << (at & 7)
    bits[size - 1 - (at >> MARK_BLOCK_SHIFT)] = 1

cdef inline void mark(View table, i64 at) noexcept nogil:
    if at >= table.marks_base:
        mark_bit(table.marks, table.marks_size, at - table.marks_base)

cdef inline bint lacks(View table, i64 at) noexcept nogil:
    """Whether a position's page has yet to be loaded, in which case it is marked as wanted."""
    if not table.has_absent or not table.base <= at < table.room:
        return False
    if table.pages[at >> table.shift] == LOADED:
        return False
    table.pages[at >> table.shift] = WANTED
    return True

# Links. They lead to a position, or to one of these.

cdef enum:
    EDGE = -1, LOST = -2

cdef inline i64 earlier(View steps, i64 at) noexcept nogil:
    cdef Step* step = step_at(steps, at)
    if step.flags & FIRST:
        return EDGE
    return LOST if step.flags & GAP_BEFORE else step.before

cdef inline i64 later(View steps, i64 at, bint across) noexcept nogil:
    cdef Step* step = step_at(steps, at)
    if step.flags & LAST and not across:
        return EDGE
    return LOST if step.flags & GAP_AFTER else step.after

# Searching a table whose records begin with their rising ids

cdef struct Sorted:
    View table
    Ints fences  # The first id of each page. There are none unless a page is absent.
    i64 fence_count

cdef inline Sorted sorted_of(table) except *:
    """The fences must be loaded."""
    cdef View view = view_of(table)
    if not view.has_absent:
        return Sorted(view, NULL, 0)
    cdef i64 base = table.fences.base
    return Sorted(view, ints(table.fences.data) - base, table.fences.count)

cdef inline i64 id_at(View table, i64 at) noexcept nogil:
    return <i64>load(record_at(table, at), 8)

cdef inline (i64, i64) page_of_id(Sorted ids, i64 wanted) noexcept nogil:
    """The positions among which an id belongs. The last fenced page takes in all later ones."""
    cdef int shift = ids.table.shift
    cdef i64 lo = ids.table.start >> shift, hi = ids.fence_count - 1, middle
    if hi < lo:
        return ids.table.start, ids.table.count
    if wanted >= ids.fences[hi]:
        return hi << shift, ids.table.count
    middle = max(hi - 1 - ((ids.fences[hi] - 1 - wanted) >> shift), lo)  # Right without gaps.
    if middle < hi and ids.fences[middle] <= wanted < ids.fences[middle + 1]:
        lo, hi = middle, middle + 1
    while hi - lo > 1:
        middle = (lo + hi) >> 1
        lo, hi = (middle, hi) if ids.fences[middle] <= wanted else (lo, middle)
    return lo << shift, min((lo + 1) << shift, ids.table.count)

cdef inline i64 first_from(View table, i64 start, i64 stop, i64 wanted) noexcept nogil:
    """The first position with that id or a higher one. It takes one probe where ids have no gaps."""
    if stop <= start or wanted <= id_at(table, start):
        return start
    if wanted > id_at(table, stop - 1):
        return stop
    cdef i64 lo = max(stop - 1 - (id_at(table, stop - 1) - wanted), start), middle
    cdef i64 hi = min(start + wanted - id_at(table, start), stop - 1)
    if lo == hi or id_at(table, lo) >= wanted:
        return lo
    if hi <= lo or id_at(table, hi - 1) < wanted:
        return max(hi, start)
    while lo < hi:
        middle = (lo + hi) >> 1
        lo, hi = (middle + 1, hi) if id_at(table, middle) < wanted else (lo, middle)
    return lo

cdef inline i64 find(Sorted ids, i64 wanted) noexcept nogil:
    cdef i64 lo, hi
    lo, hi = page_of_id(ids, wanted)
    cdef i64 at = first_from(ids.table, lo, hi, wanted)
    return at if lo <= at < hi and id_at(ids.table, at) == wanted else -1

# SplitMix64. Its state is one word, and its numbers do not depend on NumPy's version.

cdef inline u64 scramble(u64 word) noexcept nogil:
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9ULL
    word = (word ^ (word >> 27)) * 0x94D049BB133111EBULL
    return word ^ (word >> 31)

cdef inline double fraction_of(u64 word) noexcept nogil:
    return <i64>(word >> 11) / 9007199254740992.0

cdef inline double next_fraction(Words generator) noexcept nogil:
    generator[0] += 0x9E3779B97F4A7C15ULL
    return fraction_of(scramble(generator[0]))

cdef inline i64 next_below(Words generator, i64 bound) noexcept nogil:
    return min(<i64>(next_fraction(generator) * bound), bound - 1)
