"""64-bit digests of observations, which tell whether a step continues its stream's last one.

A digest fits in the stream's record, so the test holds after that step is sealed or evicted.
"""

import hashlib

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.frames import Frame
from diskreplay.native.intrinsics import kernel, load8, load64
from diskreplay.native.rng import scramble
from diskreplay.schema.casts import value_bytes

_SALT_STEP = np.uint64(0x9E3779B97F4A7C15)


def digest_rows(columns: list[Array], count: int) -> Array:
    """One digest for each of `count` rows, over all the columns."""
    digests = np.zeros(count, np.uint64)
    for column in columns:
        if column.dtype == object and count and isinstance(column[0], Frame):
            column = np.concatenate([digest_rows([_as_given(frame)], 1) for frame in column])
        elif column.dtype == object:
            hashed = (hashlib.blake2b(value_bytes(value), digest_size=8) for value in column)
            column = np.frombuffer(b"".join(each.digest() for each in hashed), np.uint64)
        _absorb(np.ascontiguousarray(column).reshape(-1).view(np.uint8), digests)
    return digests


def _as_given(frame: Frame) -> Array:
    return np.frombuffer(frame.packet, np.uint8) if frame.pixels is None else frame.pixels


@kernel
def _absorb(rows: Array, digests: Array) -> None:
    """A sum of each word scrambled with its own salt, so that no step waits for the last."""
    size = len(rows) // max(len(digests), 1)
    for row in range(len(digests)):
        start, salt = np.int64(rows.ctypes.data) + row * size, scramble(digests[row])
        total, rest = np.uint64(0), 0
        for offset in range(0, size - 7, 8):
            salt += _SALT_STEP
            total += scramble(np.uint64(load64(start + offset)) ^ salt)
        for offset in range(size & ~7, size):
            rest = rest << 8 | load8(start + offset)
        digests[row] = total + scramble(np.uint64(rest) ^ (salt + _SALT_STEP))
