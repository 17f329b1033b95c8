"""The numbers of a set's stores, and the ids that tell their steps apart."""

import re
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from diskreplay.base.urls import shown_url
from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.sampling.population import SHIFT

LOCAL = 2**SHIFT - 1
MAX_STORES = 2 ** (63 - SHIFT)


class Numbering:
    """Gives each store a number for good. That of a store that has left is not given again."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}

    def assign_by_name(self, keys: Mapping[str, Hashable]) -> dict[str, int]:
        """For stores by URL. Numbers follow from names where they can, so all processes agree."""
        is_first, numbers = not self.numbers, {}
        for url in sorted(keys, key=lambda url: _number_in(url) is None):
            if (wanted := _number_in(url)) is None:
                wanted = 0 if is_first else zlib.crc32(shown_url(url).encode(errors="replace"))
            numbers[url] = self.assign(keys[url], wanted)
        return numbers

    def replace(self, numbers: Mapping[Any, int]) -> None:
        self.numbers = dict(numbers)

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


def _number_in(url: str) -> int | None:
    match = re.search(r"([0-9]+)(\.zarr)?$", url)
    return int(match[1]) if match and int(match[1]) < MAX_STORES else None
