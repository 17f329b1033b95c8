"""64-bit digests of observations, which tell whether a step continues its stream's last one.

A digest fits in the stream's record, so the test holds after that step is sealed or evicted.
"""

import hashlib

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.frames import Frame
from diskreplay.kernels import links
from diskreplay.schema.casts import value_bytes


def digest_rows(columns: list[Array], count: int) -> Array:
    """One digest for each of `count` rows, over all the columns."""
    digests = np.zeros(count, np.uint64)
    for column in columns:
        if column.dtype == object and count and isinstance(column[0], Frame):
            column = np.concatenate([digest_rows([_as_given(frame)], 1) for frame in column])
        elif column.dtype == object:
            hashed = (hashlib.blake2b(value_bytes(value), digest_size=8) for value in column)
            column = np.frombuffer(b"".join(each.digest() for each in hashed), np.uint64)
        links.digest(np.ascontiguousarray(column), digests)
    return digests


def _as_given(frame: Frame) -> Array:
    return np.frombuffer(frame.packet, np.uint8) if frame.pixels is None else frame.pixels
