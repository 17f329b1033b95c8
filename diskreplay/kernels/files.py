"""Mapping stored files. A random batch from a large store meets a thousand that are not mapped."""

import os
from typing import Any

import cython
from cython import cast
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import Bytes, i64
from cython.cimports.libc.errno import ENOMEM, errno
from cython.cimports.posix import mman

from diskreplay.errors import OutOfMemory

cnp.import_array()


@cython.final
@cython.cclass
class _Region:
    start: Bytes
    size: i64

    def __dealloc__(self) -> None:
        thread = n.release_gil(self.size > 1 << 24)  # It may free a deleted file's blocks.
        mman.munmap(self.start, self.size)
        n.restore_gil(thread)


def owning(address: i64, size: cnp.npy_intp, is_writable: cython.bint) -> Any:
    """The bytes of a mapping, which lasts until the last array over it is gone."""
    region = _Region()
    region.start, region.size = cast(Bytes, address), size
    result = cnp.PyArray_SimpleNewFromData(1, cython.address(size), cnp.NPY_UINT8, region.start)
    cnp.set_array_base(result, region)
    if not is_writable:
        cnp.PyArray_CLEARFLAGS(result, cnp.NPY_ARRAY_WRITEABLE)
    return result


def map_descriptor(file: cython.int, size: i64, random_access: cython.bint) -> Any:
    """A file's first bytes, read-only."""
    if size == 0:
        return n.new_array(0, cnp.NPY_UINT8)
    start = mman.mmap(cython.NULL, size, mman.PROT_READ, mman.MAP_SHARED, file, 0)
    if start == mman.MAP_FAILED:
        raise map_failure(errno, size)
    if random_access:
        mman.madvise(start, size, mman.MADV_RANDOM)
    return owning(cast(i64, start), size, False)


def map_failure(number: cython.int, size: i64) -> Any:
    kind = OutOfMemory if number == ENOMEM else OSError
    return kind(number, f"could not map {size:,} bytes: {os.strerror(number)}")


def read_ahead(content: cnp.ndarray, bounds: Any) -> None:
    """Have the system start to read some parts of a map, each a start and a stop."""
    bounds = n.as_ints(bounds)
    first, bound, size = n.bytes_of(content), n.ints(bounds), n.size_of(content)
    for i in range(len(bounds)):
        n.read_soon(first + bound[2 * i], min(bound[2 * i + 1], size) - bound[2 * i])


def read_chunks_ahead(chunks: cnp.ndarray) -> None:
    """So that the disk works on them all at once."""
    first, count = cast(n.Chunks, n.ints(chunks)), len(chunks)
    thread = n.release_gil(True)
    for chunk in first[:count]:
        n.read_soon(cast(Bytes, chunk.address), chunk.size + n.CRC_BYTES)
    n.restore_gil(thread)


def chunk_edges(head: cnp.ndarray, room: i64, first: i64, size: i64, raw_size: i64) -> Any:
    """Where each chunk of a shard begins, and the last ends, from an index of `room` entries.

    None unless they lie end to end from `first` to `size`, and have any `raw_size`.
    """
    entries = cast(n.Ints, n.bytes_of(head))
    count: i64 = 0
    for i in range(room):
        count += entries[2 * i] != -1
    result = n.new_array(count + 1, cnp.NPY_INT64)
    edges = n.ints(result)
    edges[0] = first
    for i in range(count):
        offset: i64 = entries[2 * i]
        length: i64 = entries[2 * i + 1]
        if offset != edges[i] or not n.CRC_BYTES < length <= size or 0 < raw_size != length:
            return None
        edges[i + 1] = offset + length
    return result if count and edges[count] == size else None


def is_intact(stored: cnp.ndarray) -> cython.bint:
    """Whether some bytes end with the CRC-32C of the others."""
    size: i64 = len(stored) - n.CRC_BYTES
    return size > 0 and n.is_intact(n.bytes_of(stored), size)
