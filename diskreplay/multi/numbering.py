"""The numbers of a set's stores, and the ids that tell their steps apart."""

from collections.abc import Hashable, Iterator

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError

# In a set, an id or a position has its store's number above this many bits.
SHIFT = 52
LOCAL = 2**SHIFT - 1
MAX_STORES = 2 ** (63 - SHIFT)


class Numbering:
    """Gives each store a number for good. That of a store that has left is not given again."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}

    def assign(self, key: Hashable, wanted: int) -> int:
        """The store's number: if it is new, the first free one from `wanted` on."""
        if key not in self.numbers:
            taken = set(self.numbers.values())
            if len(taken) == MAX_STORES:
                raise UsageError(f"a set has at most {MAX_STORES} stores")
            tries = ((wanted + step) % MAX_STORES for step in range(MAX_STORES))
            self.numbers[key] = next(number for number in tries if number not in taken)
        return self.numbers[key]


def tagged(number: int, values: Array) -> Array:
    """A store's own ids or positions as the set's. Padding, -1, stays as it is."""
    return values | (number << SHIFT)


def split(values: Array) -> Iterator[tuple[int, Array, Array]]:
    """For each store among flat tagged values: its number, their rows, and its own values."""
    numbers = values >> SHIFT
    order = numbers.argsort(kind="stable")
    ordered = numbers[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(values)]
    own = values[order] & LOCAL
    for start, stop in zip(edges, edges[1:] if len(values) else (), strict=False):
        yield int(ordered[start]), order[start:stop], own[start:stop]


def apportion(total: int, shares: Array) -> Array:
    """Whole numbers that add up to `total`, as near as can be to shares that do."""
    counts = np.maximum(np.floor(shares), 0).astype(np.int64)
    while counts.sum() > total:
        counts[np.where(counts > 0, shares - counts, np.inf).argmin()] -= 1
    counts[(counts - shares).argsort(kind="stable")[: total - counts.sum()]] += 1
    return counts
