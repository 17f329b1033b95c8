"""Sets of positions, as a bit for each, which cost what they hold to list.

The bits are followed by a byte for each block of them, last block first, that is set if any may be.
"""

import numpy as np

from diskreplay.batch import Array
from diskreplay.native import maps
from diskreplay.native.intrinsics import kernel

_BLOCK_SHIFT = 9
_BLOCK_BYTES = 2**_BLOCK_SHIFT // 8
_ONES = np.array([value.bit_count() for value in range(256)], np.uint8)
_NO_COUNTS = np.zeros(0, np.int64)


class Marks:
    """Kernels take `bits`, and set them with `mark`."""

    def __init__(self, room: int = 0) -> None:
        self.bits = maps.zero_bytes(((room >> _BLOCK_SHIFT) + 1) * (_BLOCK_BYTES + 1))

    def grow(self, room: int) -> None:
        if room >> _BLOCK_SHIFT >= len(self.bits) // (_BLOCK_BYTES + 1):
            grown = Marks(room)
            grown.absorb(self)
            self.bits = grown.bits

    def add(self, positions: Array) -> None:
        """Those that are negative are skipped."""
        _mark_all(self.bits, np.ascontiguousarray(positions, np.int64).reshape(-1))

    def add_range(self, lo: int, hi: int) -> None:
        _set_range(self.bits, lo, hi, True)

    def remove_range(self, lo: int, hi: int) -> int:
        """Returns how many were there."""
        count = _set_range(self.bits, lo, hi, False)
        maps.release(self.bits[-(-lo // 8) : hi // 8])
        return count

    def absorb(self, other: "Marks", shift: int = 0, counts: Array = _NO_COUNTS) -> None:
        """Add another set. `counts` gains the new members, by `position >> shift`."""
        _absorb(self.bits, other.bits, other.blocks(), shift, counts)

    def clear(self) -> None:
        self.bits = maps.zero_bytes(len(self.bits))

    def blocks(self) -> Array:
        blocks = len(self.bits) // (_BLOCK_BYTES + 1)
        return blocks - 1 - self.bits[-blocks:].view(bool).nonzero()[0][::-1]

    def listed(self, clear: bool = False) -> Array:
        blocks = self.blocks()
        positions = np.empty(_count(self.bits, blocks) + 1, np.int64)
        _list(self.bits, blocks, clear, positions)
        return positions[:-1]


@kernel
def mark(bits: Array, at: int) -> None:
    bits[at >> 3] |= 1 << (at & 7)
    bits[len(bits) - 1 - (at >> _BLOCK_SHIFT)] = 1


@kernel
def _mark_all(bits: Array, positions: Array) -> None:
    for at in positions:
        if at >= 0:
            mark(bits, at)


@kernel
def _set_range(bits: Array, lo: int, hi: int, value: bool) -> int:
    count = 0
    for block in range(lo >> _BLOCK_SHIFT, ((hi - 1) >> _BLOCK_SHIFT) + 1 if lo < hi else 0):
        start, stop = max(lo, block << _BLOCK_SHIFT), min(hi, (block + 1) << _BLOCK_SHIFT)
        if not (value or bits[len(bits) - 1 - block]):
            continue
        for at in range(start >> 3, (stop + 7) >> 3):
            mask = (255 << max(start - 8 * at, 0)) & (255 >> max(8 * at + 8 - stop, 0))
            count += _ONES[bits[at] & mask]
            bits[at] = bits[at] | mask if value else bits[at] & ~mask
        bits[len(bits) - 1 - block] = value or stop - start < 1 << _BLOCK_SHIFT
    return count


@kernel
def _absorb(bits: Array, other: Array, blocks: Array, shift: int, counts: Array) -> None:
    for block in blocks:
        bits[len(bits) - 1 - block] = 1
        for at in range(block * _BLOCK_BYTES, (block + 1) * _BLOCK_BYTES):
            fresh = np.int64(other[at]) & ~np.int64(bits[at])
            bits[at] |= fresh
            if len(counts) and fresh and shift >= 3:
                counts[at >> (shift - 3)] += _ONES[fresh]
            elif len(counts) and fresh:
                for bit in range(8):
                    if fresh >> bit & 1:
                        counts[(8 * at + bit) >> shift] += 1


@kernel
def _count(bits: Array, blocks: Array) -> int:
    count = 0
    for block in blocks:
        for at in range(block * _BLOCK_BYTES, (block + 1) * _BLOCK_BYTES):
            count += _ONES[bits[at]]
    return count


@kernel
def _list(bits: Array, blocks: Array, clear: bool, out: Array) -> None:
    """`out` has a spare entry, which saves a branch."""
    count = 0
    for block in blocks:
        for at in range(block * _BLOCK_BYTES, (block + 1) * _BLOCK_BYTES):
            value = np.int64(bits[at])
            if value:
                for bit in range(8):
                    out[count] = 8 * at + bit
                    count += int(value >> bit & 1)
                bits[at] = 0 if clear else value
        bits[len(bits) - 1 - block] = not clear
