"""Sets of positions, as a bit for each, which cost what they hold to list.

The bits are followed by a byte for each block of them, last block first, that is set if any may be.
"""

import numpy as np

from diskreplay.batch import Array
from diskreplay.kernels import tables
from diskreplay.native import maps

_BLOCK_SHIFT = 9
_BLOCK_BYTES = 2**_BLOCK_SHIFT // 8
_NO_COUNTS = np.zeros(0, np.int64)


class Marks:
    """Kernels set the `bits` themselves."""

    def __init__(self, room: int = 0) -> None:
        self.bits = maps.zero_bytes(((room >> _BLOCK_SHIFT) + 1) * (_BLOCK_BYTES + 1))

    def grow(self, room: int) -> None:
        if room >> _BLOCK_SHIFT >= len(self.bits) // (_BLOCK_BYTES + 1):
            grown = Marks(room)
            grown.absorb(self)
            self.bits = grown.bits

    def add(self, positions: Array) -> None:
        """Those that are negative are skipped."""
        tables.mark_all(self.bits, positions)

    def add_range(self, lo: int, hi: int) -> None:
        tables.set_range(self.bits, lo, hi, True)

    def remove_range(self, lo: int, hi: int) -> int:
        """Returns how many were there."""
        count = tables.set_range(self.bits, lo, hi, False)
        maps.release(self.bits[-(-lo // 8) : hi // 8])
        return count

    def absorb(self, other: "Marks", shift: int = 0, counts: Array = _NO_COUNTS) -> None:
        """Add another set. `counts` gains the new members, by `position >> shift`."""
        tables.absorb(self.bits, other.bits, shift, counts)

    def clear(self) -> None:
        self.bits = maps.zero_bytes(len(self.bits))

    def blocks(self) -> Array:
        blocks = len(self.bits) // (_BLOCK_BYTES + 1)
        return blocks - 1 - self.bits[-blocks:].view(bool).nonzero()[0][::-1]

    def listed(self, clear: bool = False) -> Array:
        return tables.list_marks(self.bits, self.blocks(), clear)
