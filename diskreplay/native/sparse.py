"""Working copies: in RAM while there is plenty, and beyond that in files that can be paged out.

A write to a mapped file can wait a second for the file system's journal, so RAM comes first.
"""

import errno
import math
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from functools import partial

import numpy as np

from diskreplay.batch import Array
from diskreplay.native import maps, memory
from diskreplay.native.threads import in_background

# A process may always take this much RAM, and looks at what is free each time it takes as much.
ALLOWANCE = 2**25

# A file claims to be this long from the start, so that growing it needs no descriptor.
_FILE_BYTES = 2**42


class _Use:
    """What a working copy takes, which counts for as long as it keeps this."""

    def __init__(self, scratch: "Scratch", size: int, is_on_disk: bool) -> None:
        self.scratch, self.size, self.is_on_disk = scratch, size, is_on_disk
        _uses[id(self)] = self


_uses: weakref.WeakValueDictionary[int, _Use] = weakref.WeakValueDictionary()


def _all_uses() -> list[_Use]:
    """Unlike a pass over the values, this is safe beside other threads."""
    return [use for ref in _uses.valuerefs() if (use := ref())]


def _fits_in_ram(size: int) -> bool:
    """Each process stays under half of what is still free, so that many cannot take it all."""
    held = size + sum(use.size for use in _all_uses() if not use.is_on_disk)
    return held <= ALLOWANCE or held <= memory.free_bytes() // 2


class Scratch:
    """One store's working copies. Their files are nameless, in `folder` or else the system's."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder

    def size(self, on_disk: bool) -> int:
        return sum(u.size for u in _all_uses() if u.scratch is self and u.is_on_disk == on_disk)

    def array(self, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
        """Zeros."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        is_on_disk = size >= maps.HEAP_LIMIT and not _fits_in_ram(size)
        content = maps.scratch_bytes(self.folder, size) if is_on_disk else np.zeros(size, np.uint8)
        weakref.finalize(content, id, _Use(self, size, is_on_disk))
        return np.ndarray(shape, dtype, content)


class Sparse:
    """Rows of bytes, of which `rows` has those from `base` on. Only claimed ones take memory.

    A row must be claimed before it is written, and a claim may move `rows`. Older views stay safe
    to read. Large ones map a file, in RAM or on disk, so they grow without being copied. Where that
    cannot be had, as on a full disk, they lie in the heap, so that space can still be freed.
    """

    def __init__(self, scratch: Scratch, row_bytes: int) -> None:
        self.rows, self.base = np.zeros((0, row_bytes), np.uint8), 0
        self._use, self._is_claimed = _Use(scratch, 0, False), np.zeros(0, bool)
        self._offset: int | None = None  # Where `rows` begins in its file.
        self._unchecked_bytes = 0

    @property
    def claimed_bytes(self) -> int:
        return self._use.size

    def span_for(self, first: int, stop: int) -> range:
        """Some rows, with room to grow. It keeps one before them, to stand for all that are."""
        base = max(first - 1, self.base)
        return range(base, stop + (stop - base) // 2)

    def slide(self, span: range) -> None:
        """Have a later span of rows. Those before it must have been released."""
        skipped, row_bytes = span.start - self.base, self.rows.shape[1]
        is_claimed, size = slid(self._is_claimed, skipped, len(span)), len(span) * row_bytes
        if self._offset is not None and skipped < len(self.rows):
            offset = self._offset + skipped * row_bytes
            with suppress(OSError):
                if offset + size <= _FILE_BYTES:
                    self.rows = maps.map_again(self.rows[skipped:], size).reshape(len(span), -1)
                    self.base, self._offset, self._is_claimed = span.start, offset, is_claimed
                    return
        self._move(span.start, is_claimed, self._use.is_on_disk)

    def claim(self, rows: Array) -> None:
        """Make some sorted rows writable. What they hold is undefined."""
        rows = rows - self.base
        fresh = rows[~self._is_claimed[rows]]
        size = len(fresh) * self.rows.shape[1]
        if self._has_outgrown_ram(size):
            self._move(self.base, self._is_claimed, to_disk=True)
        try:
            if self._use.is_on_disk and size:
                _allocate(self.rows, fresh)
        except OSError:
            self._move(self.base, self._is_claimed, to_disk=False)
        self._is_claimed[fresh] = True
        self._use.size += size

    def release(self, first: int, stop: int, for_good: bool = False) -> None:
        """Rows that are released `for_good` must never be claimed again."""
        first, stop = max(first - self.base, 0), max(stop - self.base, 0)
        if first >= len(self.rows):
            return
        self._use.size -= int(np.count_nonzero(self._is_claimed[first:stop])) * self.rows.shape[1]
        self._is_claimed[first:stop].fill(False)
        # A system page is often shared with the row before, and can go only with the second.
        first -= (
            first > 0 and self.rows.shape[1] >= mmap.PAGESIZE and not self._is_claimed[first - 1]
        )
        give_back = partial(maps.release, self.rows[first:stop], self._offset is not None)
        if for_good and self._use.is_on_disk:  # Freeing part of a file may wait long for the disk.
            in_background("release", give_back)
        else:
            give_back()

    def _has_outgrown_ram(self, more: int) -> bool:
        self._unchecked_bytes += more
        if self._offset is None or self._use.is_on_disk or self._unchecked_bytes < ALLOWANCE // 4:
            return False
        self._unchecked_bytes = 0
        return not _fits_in_ram(more)

    def _move(self, base: int, is_claimed: Array, to_disk: bool) -> None:
        """Copy the claimed rows to new memory."""
        shape, used = (len(is_claimed), self.rows.shape[1]), np.flatnonzero(is_claimed)
        try:
            mapped = _map_new_file(self._use.scratch.folder, math.prod(shape), to_disk)
            rows, is_file = mapped.reshape(shape), True
            if to_disk:
                _allocate(rows, used)
        except OSError:
            rows, is_file = maps.zero_array(shape, np.uint8), False
        old = self.rows[base - self.base :]
        for first, stop in runs_in(used):
            rows[first:stop] = old[first:stop]
        self.rows, self.base, self._is_claimed = rows, base, is_claimed
        self._offset, self._use.is_on_disk = 0 if is_file else None, is_file and to_disk


def slid(entries: Array, skipped: int, count: int) -> Array:
    """A copy without the first entries, and lengthened with zeros."""
    result, kept = np.zeros(count, entries.dtype), entries[skipped:][:count]
    result[: len(kept)] = kept
    return result


def runs_in(numbers: Array) -> list[list[int]]:
    """The `[start, stop)` of each run of consecutive numbers, which are sorted."""
    if not len(numbers):
        return []
    breaks = np.flatnonzero(np.diff(numbers) != 1)
    starts, lasts = numbers[np.append(0, breaks + 1)], numbers[np.append(breaks, -1)]
    return np.stack([starts, lasts + 1], axis=1).tolist()


def _map_new_file(folder: str | None, size: int, is_on_disk: bool) -> Array:
    if sys.platform != "linux" or not maps.HEAP_LIMIT <= size <= _FILE_BYTES:
        raise OSError(errno.ENOTSUP, "no scratch file")
    create = partial(tempfile.TemporaryFile, dir=folder, prefix="tmp-")
    with create() if is_on_disk else maps.memory_file() as file:
        file.truncate(2**20)
        if os.fstat(file.fileno()).st_blocks * 512 >= 2**20:
            raise OSError(errno.ENOTSUP, "no sparse files")
        file.truncate(_FILE_BYTES)
        return maps.map_shared(file.fileno(), size)


def _allocate(rows: Array, chosen: Array) -> None:
    """Let the kernel write first. On a full disk it reports an error, where we would be killed."""
    with open("/dev/zero", "rb", buffering=0) as zeros:
        for first, stop in runs_in(chosen):
            left = rows[first:stop].reshape(-1).data
            while len(left):
                left = left[zeros.readinto(left) :]
