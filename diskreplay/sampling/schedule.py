"""The blocks of a pooled pass, and when each is in the pool. pool.py has a picture."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from diskreplay.index.records import MAX_POSITIONS


class Share(NamedTuple):
    """One of some `parts` of a pass, which have no step in common."""

    number: int = 0
    parts: int = 1


class Schedule(NamedTuple):
    """The blocks of one pass, or of a share of it.

    Attributes:
        size: the pool's, in bytes.
        spans: the first id and the end of each run of ids.
        blocks: how many the share has.
        width: how many are in the pool at once.
    """

    size: int
    spans: tuple[tuple[int, int], ...]
    share: Share
    blocks: int
    width: int

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Schedule":
        size, spans, share, blocks, width = stored
        numbers = [size, *(edge for span in spans for edge in span), *share, blocks, width]
        if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
            raise ValueError("the schedule of its pass has a number outside the limits")
        if not (0 < width <= blocks <= MAX_POSITIONS and share[0] < share[1]):
            raise ValueError("the blocks of its pass are outside the limits")
        return cls(
            size, tuple((start, stop) for start, stop in spans), Share(*share), blocks, width
        )

    def to_json(self) -> list[Any]:
        return [self.size, list(map(list, self.spans)), list(self.share), self.blocks, self.width]

    @property
    def lead(self) -> int:
        """The time before the first block leaves, and after the last has entered."""
        return -(-self.width // 2)

    @property
    def duration(self) -> int:
        return 2 * self.lead + self.blocks - self.width - 1

    def turns_at(self, time: int) -> range:
        """The blocks that are in the pool, by their places in the shuffled order."""
        left = min(max(time - self.lead + 1, 0), self.blocks - self.width)
        return range(left, left + self.width)

    def stay(self, turn: int) -> tuple[int, int]:
        """When a block enters, and when it leaves."""
        enters = 0 if turn < self.width else self.lead + turn - self.width
        return enters, self.lead + turn if turn < self.blocks - self.width else self.duration

    def ids_of(self, block: int) -> Iterator[tuple[int, int]]:
        """The spans of one of the share's blocks."""
        total, count = sum(stop - start for start, stop in self.spans), self.share.parts
        # Each share gets as many steps of a round of blocks, so that rounding favours none.
        first, last = (at * (total // count) // self.blocks * count for at in (block, block + 1))
        size, number = (total if block + 1 == self.blocks else last) - first, self.share.number
        lo, hi = (first + edge * size // count for edge in (number, number + 1))
        for start, stop in self.spans:
            if max(lo, 0) < min(hi, stop - start):
                yield start + max(lo, 0), min(start + hi, stop)
            lo, hi = lo - (stop - start), hi - (stop - start)
