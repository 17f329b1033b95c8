"""Passes that read a store a block at a time, for `Epochs(pool=)`.

The ids are laid end to end and cut into equal blocks, which take their turns in shuffled order.
Each block is in the pool for a while, and each of its steps gets a random moment in that while as
its rank. So, like any other pass, this one is a few numbers, and depends on no row.

    time    0 . . . 1 2 3 . . . end
    block 0 ---------                   Three blocks wide. Whenever one leaves, the next enters.
    block 1 -----------                 The first and the last stay longer, so that no few
    block 2 -------------               blocks fill the batches at either end.
    block 3         -----------
    ...
"""

from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.codec import rows_in
from diskreplay.kernels.rng import derive_seed, fractions, new_generator, spread
from diskreplay.sampling.population import Population
from diskreplay.sampling.reading import Reach
from diskreplay.sampling.schedule import Schedule, Share
from diskreplay.sampling.scope import RANKS
from diskreplay.schema.field import held_bytes
from diskreplay.storage.array import MAX_SEGMENT_ROWS, SEGMENT_BYTES

# More blocks mix better, but the chunk where two meet is downloaded for both. So a pool has the
# usual number, unless they would be smaller than this, and never fewer than the least.
_USUAL_BLOCKS, _LEAST_BLOCKS = 20, 8
_SMALL_BLOCK_BYTES = 2**20
_LISTED_BYTES = 16  # A step's rank and id.
# Listing steps waits for the index, so it is done for several blocks at once.
_STEPS_AT_ONCE, _BLOCKS_AT_ONCE = 2**17, 256


def schedule_of(population: Population, size: int, share: Share) -> Schedule:
    schema = population.schema
    step = held_bytes([schema.fields[name] for name in schema.stored]) + _LISTED_BYTES
    steps = max(size // step, 1)
    length = max(steps // _USUAL_BLOCKS, min(_SMALL_BLOCK_BYTES // step, steps // _LEAST_BLOCKS))
    length = max(min(length, MAX_SEGMENT_ROWS, rows_in(SEGMENT_BYTES, step)), 1)
    blocks, room = -(-population.size // (length * share.parts)), steps // length
    # Unless all fit, a seventh of the room is for the blocks that are on their way.
    width = blocks if blocks <= room else max(room - -(-room // 7), 1)
    return Schedule(size, tuple(population.id_spans()), share, blocks, width)


class _Block:
    """The steps that were live when it was listed, by rank, and what keeps their bytes at hand."""

    def __init__(self, ranks: Array, ids: Array) -> None:
        order = ranks.argsort()
        self.ranks, self.ids = ranks[order], ids[order]
        self.holds: dict[object, object] = {}  # By the fields and the reach that they serve.


class Pool:
    """The blocks that are in use. It is only a cache, so a copy starts empty."""

    def __init__(self) -> None:
        self.held: list[_Block] = []
        self._pass: tuple[int, Schedule] | None = None
        self._order = np.zeros(0, np.int64)
        self._blocks: dict[int, _Block] = {}
        self._turns = range(0)
        self._used: list[_Block] = []  # Those that have left since the last batch was read.
        self._serves: object = None  # What the blocks are held for, if none has moved since.

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, ()

    def forget(self) -> None:
        """Have the next `stretch` list its blocks anew."""
        self._pass = None

    def stretch(
        self, population: Population, key: int, schedule: Schedule, start: int
    ) -> tuple[Array, int]:
        """Rows of ranks and ids from the rank `start` on, and the rank at which they stop."""
        tick = RANKS // schedule.duration
        time = min(start // tick, schedule.duration - 1)
        stop = RANKS if time == schedule.duration - 1 else (time + 1) * tick
        self._move(key, schedule, schedule.turns_at(time))
        found = []
        for block in (self._block(population, turn) for turn in self._turns):
            lo, hi = block.ranks.searchsorted([start, stop])
            found.append((block.ranks[lo:hi], block.ids[lo:hi]))
        return np.concatenate(found, axis=1), stop

    def hold(self, population: Population, names: list[str], reach: Reach) -> None:
        """Fetch the blocks in the pool and the next few, and keep any that the batch came from."""
        turns, serves = self._turns, (*names, reach)
        if self._pass is None or self._serves == serves:
            return
        coming = range(turns.start, min(turns.stop - -len(turns) // 6, self._pass[1].blocks))
        blocks = [self._block(population, turn) for turn in coming]
        # A new shard's chunk table is waited for. This gets those of many blocks together.
        if new := [block for block in self._blocks.values() if len(block.ids) and not block.holds]:
            firsts = population.hold(np.sort([block.ids.min() for block in new]), names, None)
            for block in new:
                block.holds["first"] = firsts
        self.held = list(self._used)
        for block in blocks:
            if serves not in block.holds:
                block.holds[serves] = population.hold(np.sort(block.ids), names, reach)
            self.held.append(block)
        self._serves, self._used = None if self._used else serves, []

    def _move(self, key: int, schedule: Schedule, turns: range) -> None:
        is_new = self._pass != (key, schedule)
        if is_new:
            self._pass = key, schedule
            self._order = fractions(new_generator(key), schedule.blocks).argsort(kind="stable")
        gone = [turn for turn in self._blocks if is_new or turn < turns.start]
        left = {turn: self._blocks.pop(turn) for turn in gone}
        self._used += (block for turn, block in left.items() if turn in self._turns)
        if is_new or gone or turns != self._turns:
            self._turns, self._serves = turns, None

    def _block(self, population: Population, turn: int) -> _Block:
        if turn not in self._blocks:
            self._list(population, turn)
        return self._blocks[turn]

    def _list(self, population: Population, first: int) -> None:
        """List a block, and those that follow it."""
        assert self._pass is not None
        key, schedule = self._pass
        count = _STEPS_AT_ONCE * schedule.blocks * schedule.share.parts // (population.size + 1)
        turns = range(first, schedule.blocks)[: min(count + 1, _BLOCKS_AT_ONCE)]
        spans = {t: [*schedule.ids_of(int(self._order[t]))] for t in turns if t not in self._blocks}
        flat = [span for own in spans.values() for span in own]
        found = iter(population.ids_within(np.array(flat)) if flat else ())
        for turn, own in spans.items():
            ids, places, before = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
            for start, stop in own:
                ids.append(next(found))
                places.append(ids[-1] - start + before)
                before += stop - start
            # A rank goes by the step's place among the ids, which is the same after a rewind.
            ranks, tick = np.concatenate(places), RANKS // schedule.duration
            enters, leaves = schedule.stay(turn)
            spread(ranks, derive_seed(key, turn) >> 1, enters * tick, (leaves - enters) * tick)
            self._blocks[turn] = _Block(ranks, np.concatenate(ids))
