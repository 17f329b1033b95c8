"""Memory maps that hold no file descriptor, so that thousands can stay open."""

import ctypes
import mmap
import os
import tempfile
import weakref

import numpy as np

from diskreplay.batch import Array

# Below this size an array is not worth a file.
HEAP_LIMIT = 8 * 2**20

_MAP_FIXED = 0x10
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


class _Region:
    """Owns a mapping until the last array over it is gone."""

    def __init__(self, address: int, size: int, writable: bool) -> None:
        self.__array_interface__ = {
            "data": (address, not writable),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
        weakref.finalize(self, libc.munmap, address, size).atexit = False


def map_file(path: str, random_access: bool = False) -> Array:
    """A file's bytes, read-only."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return np.zeros(0, np.uint8)
        address = _mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if random_access:
        libc.madvise(address, size, mmap.MADV_RANDOM)
    return np.asarray(_Region(address, size, False))


def map_copy_on_write(path: str, offset: int, size: int, room: int) -> Array:
    """`room` writable bytes that start as part of a file, and share its pages until written."""
    address = _mmap(0, room, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    region = _Region(address, room, True)
    with open(path, "rb", buffering=0) as file:
        _mmap(address, size, _READ_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), offset)
    return np.asarray(region)


def scratch_bytes(folder: str | None, size: int) -> Array:
    """Zeroed bytes that the system may page out to a nameless file in `folder`.

    The file is allocated for real, as a sparse one would kill the process on a full disk. When
    it cannot be had, the bytes come from the heap, so that space can still be freed.
    """
    if size < HEAP_LIMIT or not hasattr(os, "posix_fallocate"):
        return np.zeros(size, np.uint8)
    try:
        with tempfile.TemporaryFile(dir=folder, prefix="tmp-") as file:
            os.posix_fallocate(file.fileno(), 0, size)
            address = _mmap(0, size, _READ_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
    except OSError:
        return np.zeros(size, np.uint8)
    return np.asarray(_Region(address, size, True))


def scratch_array(folder: str | None, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
    size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, scratch_bytes(folder, size))


def _mmap(address: int, size: int, protection: int, flags: int, file: int, offset: int) -> int:
    result = libc.mmap(address, size, protection, flags, file, offset)
    if result == -1:
        raise OSError(ctypes.get_errno(), f"mmap failed: {os.strerror(ctypes.get_errno())}")
    return result
