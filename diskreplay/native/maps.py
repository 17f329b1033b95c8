"""Memory: maps that hold no file descriptor, so that thousands can stay open, and batches."""

import ctypes
import errno
import math
import mmap
import os
import sys
import tempfile
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np

from diskreplay.batch import Array
from diskreplay.kernels.files import map_descriptor, map_failure, owning

# Below this size an array is not worth a file.
HEAP_LIMIT = 8 * 2**20

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_LEAST_MAPPED = 2**18
_MAY_MOVE = _CLOSE_ON_EXEC = 1


libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]
libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def map_file(path: str, random_access: bool = False) -> Array:
    """A file's bytes, read-only."""
    with open(path, "rb", buffering=0) as file:
        return map_descriptor(file.fileno(), file.seek(0, os.SEEK_END), random_access)


def sparse_bytes(size: int) -> Array:
    """Zeroed bytes that take memory only in the pages that are written."""
    address = _mmap(0, size, _READ_WRITE, _ANONYMOUS, -1, 0)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        libc.madvise(address, size, mmap.MADV_NOHUGEPAGE)
    return owning(address, size, True)


def zero_bytes(size: int) -> Array:
    """As `sparse_bytes`, where the size is worth a map."""
    return sparse_bytes(size) if size >= _LEAST_MAPPED else np.zeros(size, np.uint8)


def memory_file() -> BinaryIO:
    """A nameless file in RAM. Not every build of Python has `os.memfd_create`."""
    create = getattr(libc, "memfd_create", None)
    if create is None or (file := create(b"diskreplay", _CLOSE_ON_EXEC)) < 0:
        raise OSError(errno.ENOTSUP, "no file in memory")
    return open(file, "r+b", buffering=0)


def map_shared(file: int, size: int) -> Array:
    return _owned(_mmap(0, size, _READ_WRITE, mmap.MAP_SHARED, file, 0), size)


def map_again(mapped: Array, size: int) -> Array:
    """A second map of a file from where this one begins, which `mremap` makes from a size of 0."""
    mremap, lead = libc.mremap, mapped.ctypes.data % mmap.PAGESIZE
    mremap.restype, mremap.argtypes = ctypes.c_ssize_t, [ctypes.c_size_t] * 3 + [ctypes.c_int]
    if (address := mremap(mapped.ctypes.data - lead, 0, lead + size, _MAY_MOVE)) == -1:
        raise OSError(ctypes.get_errno(), "mremap failed")
    return _owned(address, lead + size)[lead:]


def _owned(address: int, size: int) -> Array:
    """A new, writable map of a file, which is read at random."""
    libc.madvise(address, size, mmap.MADV_RANDOM)
    return owning(address, size, True)


def release(memory: Array, is_file: bool = False) -> None:
    """Give back the whole system pages in some bytes, which are then zero or as they were."""
    start = memory.ctypes.data + -memory.ctypes.data % mmap.PAGESIZE
    size = (memory.ctypes.data + memory.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        libc.madvise(start, size, mmap.MADV_REMOVE if is_file else mmap.MADV_DONTNEED)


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
    return owning(address, size, True)


def zero_array(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
    return np.ndarray(shape, dtype, zero_bytes(math.prod(shape) * np.dtype(dtype).itemsize))


def scratch_array(folder: str | None, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, scratch_bytes(folder, size))


def bytes_at(address: int, shape: tuple[int, ...]) -> Array:
    """A view of memory that the caller keeps alive."""
    interface = {"data": (address, False), "shape": shape, "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _mmap(address: int, size: int, protection: int, flags: int, file: int, offset: int) -> int:
    result = libc.mmap(address, size, protection, flags, file, offset)
    if result == -1:
        raise map_failure(ctypes.get_errno(), size)
    return result
