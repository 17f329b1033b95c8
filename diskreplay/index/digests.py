"""64-bit digests of observations, which tell whether a step continues its stream's last one.

A digest fits in the stream's record, so the test holds after that step is sealed or evicted.
"""

import hashlib

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.random import scramble
from diskreplay.storage.native import kernel, load8, load64
from diskreplay.storage.ragged import value_bytes


def digest_rows(columns: list[Array], count: int) -> Array:
    """One digest for each of `count` rows, over all the columns."""
    digests = np.zeros(count, np.uint64)
    for column in columns:
        if column.dtype == object:
            hashed = (hashlib.blake2b(value_bytes(value), digest_size=8) for value in column)
            column = np.frombuffer(b"".join(each.digest() for each in hashed), np.uint64)
        _absorb(np.ascontiguousarray(column).reshape(-1).view(np.uint8), digests)
    return digests


@kernel
def _absorb(rows: Array, digests: Array) -> None:
    size = len(rows) // max(len(digests), 1)
    for row in range(len(digests)):
        at = np.int64(rows.ctypes.data) + row * size
        end, digest = at + size, digests[row]
        if size >= 32:  # Four lanes, as each step of one must wait for the last.
            a, b, c, d = digest, digest + np.uint64(1), digest + np.uint64(2), ~digest
            while at + 32 <= end:
                a, b = _mix(a, load64(at)), _mix(b, load64(at + 8))
                c, d = _mix(c, load64(at + 16)), _mix(d, load64(at + 24))
                at += 32
            digest = _mix(_mix(_mix(scramble(a), b), c), d)
        while at + 8 <= end:
            digest, at = _mix(digest, load64(at)), at + 8
        while at < end:
            digest, at = _mix(digest, load8(at)), at + 1
        digests[row] = digest


@kernel
def _mix(digest: np.uint64, word: int) -> np.uint64:
    return scramble((digest ^ np.uint64(word)) + np.uint64(0x9E3779B97F4A7C15))
