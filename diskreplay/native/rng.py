"""SplitMix64. Its state is one word, and its numbers do not depend on NumPy's version."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.native.intrinsics import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_MASK = 2**64 - 1


def new_generator(state: int) -> Array:
    return np.array([state], np.uint64)


def derive_seed(seed: int, *labels: int) -> int:
    """A 64-bit seed that is unrelated to `seed`, and to those with other labels."""
    result = 0
    for word in (seed >> 64, seed, *labels):
        result = int(scramble(np.uint64((result + word + int(_GOLDEN)) & _MASK)))
    return result


@kernel
def scramble(word: np.uint64) -> np.uint64:
    """A one-to-one mixing of 64 bits."""
    word = (word ^ (word >> np.uint64(30))) * _FIRST
    word = (word ^ (word >> np.uint64(27))) * _SECOND
    return word ^ (word >> np.uint64(31))


@kernel
def next_fraction(generator: Array) -> float:
    """Uniform in [0, 1)."""
    generator[0] += _GOLDEN
    return np.int64(scramble(generator[0]) >> np.uint64(11)) * 2.0**-53


@kernel
def next_below(generator: Array, bound: int) -> int:
    return min(int(next_fraction(generator) * bound), bound - 1)


@kernel
def _fill_fractions(generator: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = next_fraction(generator)


@kernel
def _fill_integers(generator: Array, lo: int, hi: int, out: Array) -> None:
    for i in range(len(out)):
        out[i] = lo + next_below(generator, hi - lo)


def fractions(generator: Array, count: int) -> Array:
    out = np.empty(count)
    _fill_fractions(generator, out)
    return out


def integers(generator: Array, lo: int, hi: int, count: int) -> Array:
    out = np.empty(count, np.int64)
    _fill_integers(generator, lo, hi, out)
    return out
