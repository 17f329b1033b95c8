"""Random numbers and keyed hashes, by the array."""

from typing import Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels.native import i64, u64

cnp.import_array()


def derive_seed(seed: Any, *labels: Any) -> int:
    """A 64-bit seed that is unrelated to `seed`, and to those with other labels."""
    result: u64 = 0
    for word in (seed >> 64, seed, *labels):
        result = n.scramble((result + word + 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF)
    return result


def new_generator(state: u64) -> cnp.ndarray:
    generator = n.new_array(1, cnp.NPY_UINT64)
    n.words(generator)[0] = state
    return generator


def fractions(generator: cnp.ndarray, count: i64) -> cnp.ndarray:
    """Uniform in [0, 1)."""
    result = n.new_array(count, cnp.NPY_FLOAT64)
    state, out = n.words(generator), n.floats(result)
    for i in range(count):
        out[i] = n.next_fraction(state)
    return result


def integers(generator: cnp.ndarray, lo: i64, hi: i64, count: i64) -> cnp.ndarray:
    result = n.new_array(count, cnp.NPY_INT64)
    state, out = n.words(generator), n.ints(result)
    for i in range(count):
        out[i] = lo + n.next_below(state, hi - lo)
    return result


def permuted(values: Any, size: u64, key: u64) -> cnp.ndarray:
    """Where some numbers below `size` go in a shuffle of them all, which is never listed.

    A Feistel network shuffles a power of 4, and is applied again while its result is too large.
    """
    result = n.as_ints(values).copy()
    out = cython.cast(n.Words, n.ints(result))
    half: u64 = 3
    while size > cython.cast(u64, 1) << 2 * half:
        half += 1
    mask: u64 = (cython.cast(u64, 1) << half) - 1
    for i in range(n.size_of(result)):
        while True:
            left, right, salt = out[i] >> half, out[i] & mask, key
            for _ in range(8):
                salt = n.scramble(salt + 1)
                left, right = right, left ^ n.scramble(salt ^ right) & mask
            out[i] = left << half | right
            if out[i] < size:
                break
    return result


def spread(places: cnp.ndarray, key: u64, first: i64, count: i64) -> None:
    """Replace each place with one of `count` ranks from `first` on, evenly by a keyed hash."""
    at = n.ints(places)
    for i in range(n.size_of(places)):
        share = n.fraction_of(n.scramble(n.scramble(at[i]) ^ key))
        at[i] = first + min(cython.cast(i64, share * count), count - 1)
