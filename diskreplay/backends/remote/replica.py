"""Sparse copies of remote objects in RAM, whose parts last as long as something uses them.

A part is written once, where no other lies, and its pages are given back only when nothing
refers to it. So bytes that a reader has verified never change under it.
"""

import mmap
import sys
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from diskreplay.backends.backend import Mapped, Permit, Ranges
from diskreplay.native import maps

_LARGE_BYTES = 2**17
_POPULATE_WRITE = 23

# Starts and stops, in order.
Spans = list[tuple[int, int]]


@dataclass(eq=False)
class Part:
    """Some of a replica's bytes. They are there once `arrival` has succeeded, or if it is None.

    Attributes:
        is_kept: every lasting map has it, and keeps it alive, whether it is claimed or not.
    """

    spans: Spans
    arrival: Future[None] | None = None
    is_kept: bool = False

    def has_failed(self) -> bool:
        arrival = self.arrival
        return bool(arrival and arrival.done() and (arrival.cancelled() or arrival.exception()))

    def has_arrived(self) -> bool:
        return self.arrival is None or (self.arrival.done() and not self.has_failed())


@dataclass(eq=False)
class Claim:
    """The parts that cover some wanted ranges. With `is_lasting`, maps of them may be kept."""

    replica: "Replica"
    wanted: Ranges
    parts: list[Part]
    is_lasting: bool = False


class Replica:
    """One object. `size` falls short once it has proved not to be the object that was wanted."""

    def __init__(self, size: int) -> None:
        self.content = maps.sparse_bytes(size)
        self.size, self.version = size, b""
        self.permit = Permit()
        self.lasting_claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._parts: list[tuple[weakref.ref[Part], Spans]] = []

    def is_sound(self) -> bool:
        return self.size == len(self.content)

    def note(self, version: bytes, size: int | None = None) -> None:
        """Bytes have come from this version, which has `size` bytes if it is cut short."""
        self.version = self.version or version
        if size is not None:
            self.size = min(self.size, size)
        elif version != self.version:
            self.size = 0

    def add(self, spans: Spans) -> Part:
        part = Part(spans)
        self._parts.append((weakref.ref(part), spans))
        return part

    def make_room(self, start: int, stop: int) -> None:
        """Take the pages of a large span in one call, which is cheaper than a fault for each."""
        if sys.platform == "linux" and stop - start >= _LARGE_BYTES:
            start -= start % mmap.PAGESIZE
            maps.libc.madvise(self.content.ctypes.data + start, stop - start, _POPULATE_WRITE)

    def parts(self) -> list[Part]:
        """Those that are here or on their way. The pages of dropped ones are given back."""
        found = [(reference(), spans) for reference, spans in self._parts]
        alive = [part for part, _ in found if part]
        if len(alive) < len(found):
            self._parts = [(weakref.ref(part), part.spans) for part in alive]
            self._free(joined(spans for part, spans in found if not part), alive)
        return [part for part in alive if not part.has_failed()]

    def mapped(self, claim: Claim) -> Mapped:
        """A map of a claim's parts, which have arrived, and if they last, of all others that do."""
        lasting = {part for each in self.lasting_claims if each.is_lasting for part in each.parts}
        lasting.update(part for part in self.parts() if part.is_kept)
        parts, permit = claim.parts, None
        if lasting.issuperset(parts):
            parts, permit = [part for part in lasting if part.has_arrived()], self.permit
        bounds = np.array(joined(part.spans for part in parts), np.int64).reshape(-1, 2)
        return Mapped(np.asarray(_Loan(self, parts))[: self.size], bounds, self.version, permit)

    def revoke(self) -> None:
        permit, self.permit = self.permit, Permit()
        permit.is_revoked = True

    def _free(self, spans: Spans, alive: list[Part]) -> None:
        used = _pages(span for part in alive for span in part.spans)
        for start, stop in without(_pages(spans), used):
            maps.libc.madvise(self.content.ctypes.data + start, stop - start, mmap.MADV_DONTNEED)


class _Loan:
    """The base of a map's arrays, through which they keep their parts alive."""

    def __init__(self, replica: Replica, parts: list[Part]) -> None:
        self._replica, self._parts = replica, parts
        self.__array_interface__ = replica.content.__array_interface__


def joined(lists: Iterable[Iterable[tuple[int, int]]]) -> Spans:
    """The fewest spans that cover the same bytes."""
    result: Spans = []
    for start, stop in sorted(span for spans in lists for span in spans):
        if not result or start > result[-1][1]:
            result.append((start, stop))
        elif stop > result[-1][1]:
            result[-1] = result[-1][0], stop
    return result


def touches(spans: Spans, start: int, stop: int) -> bool:
    """Whether any of some joined spans has a byte from `start` to `stop`."""
    before = bisect_left(spans, (stop, 0)) - 1
    return start < stop and before >= 0 and spans[before][1] > start


def without(spans: Spans, taken: Spans) -> Iterator[tuple[int, int]]:
    """What is left of some joined spans, outside others."""
    for start, stop in spans:
        at = max(bisect_left(taken, (start, 0)) - 1, 0)
        while at < len(taken) and taken[at][0] < stop:
            if taken[at][0] > start:
                yield start, taken[at][0]
            start, at = max(start, taken[at][1]), at + 1
        if start < stop:
            yield start, stop


def _pages(spans: Iterable[tuple[int, int]]) -> Spans:
    page = mmap.PAGESIZE
    return joined([((start - start % page, stop + -stop % page) for start, stop in spans)])
