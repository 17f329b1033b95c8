"""Long arrays that take memory only in the rows that are used."""

import ctypes
import errno
import mmap
import os
import sys
import tempfile
from contextlib import suppress
from functools import partial

import numpy as np

from diskreplay.batch import Array
from diskreplay.native import maps
from diskreplay.native.threads import in_background

# A scratch file claims to be this long from the start, so that growing it needs no descriptor.
_FILE_BYTES = 2**42
_MAY_MOVE = 1


class Sparse:
    """Rows of bytes. A row must be claimed before it is written, and a claim may move `rows`.

    Large ones lie in a nameless file in `folder`, which the system may page out. Where that cannot
    be had, as on a full disk, they lie in the heap, so that space can still be freed.
    """

    def __init__(self, folder: str | None, row_bytes: int) -> None:
        self.rows = np.zeros((0, row_bytes), np.uint8)
        self.claimed_bytes = 0
        self._folder, self._is_file = folder, False
        self._is_claimed = np.zeros(0, bool)

    def grow(self, count: int) -> None:
        """Have at least `count` rows. Older views stay safe to read."""
        if count <= len(self.rows):
            return
        count += count // 2
        size = count * self.rows.shape[1]
        self._is_claimed = np.pad(self._is_claimed[: len(self.rows)], (0, count - len(self.rows)))
        with suppress(OSError):
            if self._is_file:
                self.rows = _mapped_again(self.rows, size).reshape(count, -1)
                return
            if size >= maps.HEAP_LIMIT:
                self._move_to(_sparse_file(self._folder, size), is_file=True)
                return
        self._move_to_heap()

    def claim(self, rows: Array) -> None:
        """Make some sorted rows writable. What they hold is undefined."""
        fresh = rows[~self._is_claimed[rows]]
        try:
            if self._is_file and len(fresh):
                _allocate(self.rows, fresh)
        except OSError:
            self._move_to_heap()
        self._is_claimed[fresh] = True
        self.claimed_bytes += len(fresh) * self.rows.shape[1]

    def release(self, first: int, stop: int, for_good: bool = False) -> None:
        """Rows that are released `for_good` must never be claimed again."""
        if first >= len(self.rows):
            return
        claimed = int(np.count_nonzero(self._is_claimed[first:stop]))
        self.claimed_bytes -= claimed * self.rows.shape[1]
        self._is_claimed[first:stop].fill(False)
        # A system page is often shared with the row before, and can go only with the second.
        first -= (
            first > 0 and self.rows.shape[1] >= mmap.PAGESIZE and not self._is_claimed[first - 1]
        )
        give_back = partial(maps.release, self.rows[first:stop], self._is_file)
        if for_good and self._is_file:  # Freeing part of a file may wait long for the disk.
            in_background("release", give_back)
        else:
            give_back()

    def _move_to_heap(self) -> None:
        self._move_to(maps.zero_bytes(len(self._is_claimed) * self.rows.shape[1]), is_file=False)

    def _move_to(self, memory: Array, is_file: bool) -> None:
        rows, used = memory.reshape(len(self._is_claimed), self.rows.shape[1]), self._is_claimed
        if is_file:
            _allocate(rows, np.flatnonzero(used))
        for first, stop in runs_in(np.flatnonzero(used)):
            rows[first:stop] = self.rows[first:stop]
        self.rows, self._is_file = rows, is_file


def runs_in(numbers: Array) -> list[list[int]]:
    """The `[start, stop)` of each run of consecutive numbers, which are sorted."""
    if not len(numbers):
        return []
    breaks = np.flatnonzero(np.diff(numbers) != 1)
    starts, lasts = numbers[np.append(0, breaks + 1)], numbers[np.append(breaks, -1)]
    return np.stack([starts, lasts + 1], axis=1).tolist()


def _sparse_file(folder: str | None, size: int) -> Array:
    if sys.platform != "linux" or size > _FILE_BYTES:
        raise OSError(errno.ENOTSUP, "no scratch file")
    with tempfile.TemporaryFile(dir=folder, prefix="tmp-") as file:
        file.truncate(2**20)
        if os.fstat(file.fileno()).st_blocks * 512 >= 2**20:
            raise OSError(errno.ENOTSUP, "no sparse files")
        file.truncate(_FILE_BYTES)
        return maps.map_shared(file.fileno(), size)


def _mapped_again(rows: Array, size: int) -> Array:
    """A second and longer map of a file, which `mremap` makes from an old size of 0."""
    if size > _FILE_BYTES:
        raise OSError(errno.EFBIG, "the scratch file is too short")
    mremap = maps.libc.mremap
    mremap.restype, mremap.argtypes = ctypes.c_ssize_t, [ctypes.c_size_t] * 3 + [ctypes.c_int]
    if (address := mremap(rows.ctypes.data, 0, size, _MAY_MOVE)) == -1:
        raise OSError(ctypes.get_errno(), "mremap failed")
    return maps.owned(address, size)


def _allocate(rows: Array, chosen: Array) -> None:
    """Let the kernel write first. On a full disk it reports an error, where we would be killed."""
    with open("/dev/zero", "rb", buffering=0) as zeros:
        for first, stop in runs_in(chosen):
            left = rows[first:stop].reshape(-1).data
            while len(left):
                left = left[zeros.readinto(left) :]
