"""The blocks of a pooled pass, and when each is in the pool. pool.py has a picture."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from diskreplay.index.records import MAX_POSITIONS


class Share(NamedTuple):
    """One of some `parts` of a pass, which have no step in common.

    The parts are equal, unless each run of `workers` takes turns at a number of `batches` that it
    cannot divide evenly. Each part then has as many steps as it has turns.
    """

    number: int = 0
    parts: int = 1
    workers: int = 1
    batches: int = 0

    def of_round(self, first: int, size: int) -> tuple[int, int]:
        """Its stretch of a round of `size` steps. `first` came before, a multiple of `parts`."""
        worker = self.number % self.workers
        edges = self.number - worker, self.number - worker + self.workers
        lo, hi = (first + edge * size // self.parts for edge in edges)
        if not self.batches:
            return lo, hi
        # Rounding goes by the running total, so that it favours no worker.
        before, (each, rest) = (
            first // self.parts * self.workers,
            divmod(self.batches, self.workers),
        )
        turns = (at * each + min(at, rest) for at in (worker, worker + 1))
        start, stop = (
            (before + hi - lo) * turn // self.batches - before * turn // self.batches
            for turn in turns
        )
        return lo + start, lo + stop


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
        if not (0 < width <= blocks <= MAX_POSITIONS and share[0] < share[1] and all(share[2:])):
            raise ValueError("the blocks of its pass are outside the limits")
        return cls(
            size, tuple((start, stop) for start, stop in spans), Share(*share), blocks, width
        )

    def to_json(self) -> list[Any]:
        share = list(self.share if self.share.batches else self.share[:2])
        return [self.size, list(map(list, self.spans)), share, self.blocks, self.width]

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
        size = (total if block + 1 == self.blocks else last) - first
        lo, hi = self.share.of_round(first, size)
        for start, stop in self.spans:
            if max(lo, 0) < min(hi, stop - start):
                yield start + max(lo, 0), min(start + hi, stop)
            lo, hi = lo - (stop - start), hi - (stop - start)
