"""Sets of positions, as a bit for each, which cost what they hold to list.

The bits are followed by a byte for each block of them, last block first, that is set if any may be.
"""

from diskreplay.batch import Array
from diskreplay.kernels import tables
from diskreplay.native import maps

_BLOCK_SHIFT = 9
_BLOCK_BYTES = 2**_BLOCK_SHIFT // 8


class Marks:
    """Kernels set the `bits` themselves. They begin at `base`. Lower positions are skipped."""

    def __init__(self, room: range = range(0)) -> None:
        self.base = room.start >> _BLOCK_SHIFT << _BLOCK_SHIFT
        blocks = (room.stop - self.base >> _BLOCK_SHIFT) + 1
        self.bits = maps.zero_bytes(blocks * (_BLOCK_BYTES + 1))

    def slide(self, room: range) -> None:
        moved = Marks(room)
        moved.absorb(self)
        self.bits, self.base = moved.bits, moved.base

    def add(self, positions: Array) -> None:
        tables.mark_all(self.bits, self.base, positions)

    def add_range(self, lo: int, hi: int) -> None:
        tables.set_range(self.bits, max(lo - self.base, 0), hi - self.base, True)

    def remove_range(self, lo: int, hi: int) -> int:
        """Returns how many were there."""
        lo, hi = max(lo - self.base, 0), max(hi - self.base, 0)
        count = tables.set_range(self.bits, lo, hi, False)
        maps.release(self.bits[-(-lo // 8) : hi // 8])
        return count

    def absorb(self, other: "Marks", shift: int = 0, counts: dict[int, int] | None = None) -> None:
        """Add another set. `counts` gains the new members, by `position >> shift`."""
        tables.absorb(self.bits, self.base, other.bits, other.base, shift, counts)

    def clear(self) -> None:
        self.bits = maps.zero_bytes(len(self.bits))

    def blocks(self) -> Array:
        blocks = len(self.bits) // (_BLOCK_BYTES + 1)
        return blocks - 1 - self.bits[-blocks:].view(bool).nonzero()[0][::-1]

    def start_of_run(self, stop: int) -> int:
        """The position from which all that are below `stop` are here."""
        return self.base + tables.start_of_run(self.bits, stop - self.base)

    def below(self, stop: int) -> Array:
        blocks = self.blocks()
        blocks = blocks[self.base + (blocks << _BLOCK_SHIFT) < stop]
        positions = tables.list_marks(self.bits, self.base, blocks, False)
        return positions[: positions.searchsorted(stop)]

    def listed(self, clear: bool = False) -> Array:
        return tables.list_marks(self.bits, self.base, self.blocks(), clear)
