"""Batches by their number, so that any process can choose any one of a sequence at once."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.kernels.rng import derive_seed, permuted
from diskreplay.sampling.schedule import Share


class Turn(NamedTuple):
    """Where a batch lies in a sequence.

    Attributes:
        key: sets the order of each pass of `Epochs` and, if `is_seeded`, every random number.
        number: how many batches came before it.
        items: which of the sequence's steps or sequences it has. A mix's source counts its own.
        width: the most items in a batch.
        rows: those of the batch to read, or None for all.
        share: the part of the steps that the passes go over. With None, a pass keeps its own state.
    """

    key: int
    is_seeded: bool
    number: int
    items: range
    width: int
    rows: range | None = None
    share: Share | None = None

    def divided(self, shares: Array) -> list["Turn"]:
        """The turn of each of a mix's sources."""
        spans = map(range, _dealt(self.items.start, shares), _dealt(self.items.stop, shares))
        return [
            self._replace(key=derive_seed(self.key, at), items=items)
            for at, items in enumerate(spans)
        ]

    def ranks(self, steps: int, size: int, may_repeat: bool) -> Array:
        """Which of so many steps the batch has, in passes over the `size` of them in its share."""
        assert self.share is not None
        passes, offsets = np.divmod(np.arange(self.items.start, self.items.stop), size)
        order = self._shuffled if may_repeat else self._shuffled_apart
        for number in range(passes[0], passes[-1] + 1):
            offsets[passes == number] = order(number, offsets[passes == number], size)
        if self.share.parts == 1:
            return offsets
        return permuted(offsets * self.share.parts + self.share.number, steps, 0)

    def _shuffled(self, number: int, offsets: Array, size: int) -> Array:
        return permuted(offsets, size, derive_seed(self.key, number))

    def _shuffled_apart(self, number: int, offsets: Array, size: int) -> Array:
        """No step comes twice within a batch's width, even where two passes meet."""
        width = self.width
        if size < 3 * width:  # There is no room to move steps, so every pass has the same order.
            return self._shuffled(0, offsets, size)
        ranks, is_early = self._shuffled(number, offsets, size), offsets < 2 * width
        if number and is_early.any():
            last = self._shuffled(number - 1, np.arange(size - width, size), size)
            first = self._shuffled(number, np.arange(2 * width), size)
            ranks[is_early] = first[np.isin(first, last).argsort(kind="stable")][offsets[is_early]]
        return ranks


def _dealt(total: int, shares: Array) -> list[int]:
    """Each source's part of the first so many items. No part ever falls as the total rises."""
    counts = []
    for at, share in enumerate(shares.tolist()):
        counts.append(int(total * (share / shares[at:].sum()) + 0.5) if share else 0)
        total -= counts[-1]
    return counts
