"""Shuffled passes over the steps."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.random import integers, scramble
from diskreplay.index.records import LIVE
from diskreplay.sampling.picker import Picker
from diskreplay.storage.native import kernel

# A pass is listed about this many steps at a time, which bounds its memory.
STRETCH = 2**20

RANKS = 2**63 - 1


class Pass(NamedTuple):
    """A pass visits the ids below `ceiling` in order of a keyed hash, their *rank*.

    So its whole state is a few numbers, whatever steps come and go.

    Attributes:
        done: every rank below this has had its turn.
        postponed: ids whose turn came while they were in a batch that took no repeats.
    """

    key: int = 0
    ceiling: int = 0
    done: int = RANKS
    postponed: tuple[int, ...] = ()


class Shuffler:
    """Caches the next stretch of a pass."""

    def __init__(self) -> None:
        self._key, self._start, self._stop = -1, 0, 0
        self._ranks = self._ids = np.zeros(0, np.int64)

    def draw(self, picker: Picker, generator: Array, state: Pass) -> Pass:
        """Fill the batch, and return the state after it."""
        waiting = np.array(state.postponed, np.int64)
        seen, postponed = self._offer(picker, waiting)
        postponed += waiting[seen:].tolist()
        passes = 0
        while picker.missing:
            if state.done == RANKS:
                passes += 1
                if passes == 2:  # A whole pass has not filled the batch. Can any number?
                    picker.require(picker.eligible())
                state = Pass(int(integers(generator, 0, 2**53, 1)[0]), picker.index.next_id, 0)
            ranks, ids = self._upcoming(picker, state)
            seen, repeats = self._offer(picker, ids[: 2 * picker.missing + 64])
            postponed += repeats
            state = state._replace(done=int(ranks[seen]) if seen < len(ids) else self._stop)
        return state._replace(postponed=tuple(dict.fromkeys(postponed)))

    @staticmethod
    def _offer(picker: Picker, ids: Array) -> tuple[int, list[int]]:
        positions = picker.index.find(ids)
        positions[~picker.scope.holds(positions)] = -1
        before = picker.filled
        seen = picker.offer(positions)
        if picker.replace or not before:
            return seen, []
        return seen, ids[:seen][np.isin(positions[:seen], picker.picked[:before])].tolist()

    def _upcoming(self, picker: Picker, state: Pass) -> tuple[Array, Array]:
        if self._key != state.key or not self._start <= state.done < self._stop:
            self._list(picker, state)
        first = np.searchsorted(self._ranks, state.done)
        return self._ranks[first:], self._ids[first:]

    def _list(self, picker: Picker, state: Pass) -> None:
        index: Index = picker.index
        stop = min(state.done + RANKS // (picker.scope.size // STRETCH + 1), RANKS)
        lo, hi = picker.scope.lo, min(picker.scope.hi, index.position_from(state.ceiling))
        window = index.steps.data, lo, hi, state.key, state.done, stop
        found = np.empty((2, collect_ranks(*window, np.empty((2, 0), np.int64))), np.int64)
        collect_ranks(*window, found)
        found = found[:, picker.scope.holds(index.find(found[1]))]
        self._ranks, self._ids = found[:, found[0].argsort(kind="stable")]
        self._key, self._start, self._stop = state.key, state.done, stop


@kernel
def collect_ranks(
    steps: Array, lo: int, hi: int, key: int, start: int, stop: int, out: Array
) -> int:
    """Count the live steps with ranks in a range, and fill `out`, if it has room, with them."""
    count = 0
    for at in range(lo, hi):
        mixed = scramble(scramble(np.uint64(steps[at].id)) ^ np.uint64(key))
        rank = np.minimum(np.int64(mixed >> np.uint64(1)), RANKS - 1)
        if start <= rank < stop and steps[at].flags & LIVE:
            if out.shape[1]:
                out[0, count], out[1, count] = rank, steps[at].id
            count += 1
    return count
