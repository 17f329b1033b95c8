"""A shuffled order that needs no memory: each step's rank is a keyed hash."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.index import Index
from diskreplay.index.records import EPOCH, LIVE
from diskreplay.native.intrinsics import kernel
from diskreplay.native.rng import scramble
from diskreplay.sampling.scope import Scope

RANKS = 2**63 - 1


def ranked(index: Index, scope: Scope, key: int, ceiling: int, start: int, stop: int) -> Array:
    """Rows of ranks and ids, for the steps below id `ceiling` with ranks from `start` to `stop`."""
    hi = min(scope.hi, index.position_from(ceiling))
    window = index.steps.data, scope.lo, hi, key, start, stop
    found = np.empty((2, _collect(*window, np.empty((2, 0), np.int64))), np.int64)
    _collect(*window, found)
    return found[:, scope.holds(index.find(found[1]))]


@kernel
def _collect(steps: Array, lo: int, hi: int, key: int, start: int, stop: int, out: Array) -> int:
    """Count the steps, and fill `out` if it has room. A rewind changes only an id's epoch."""
    count = 0
    for at in range(lo, hi):
        mixed = scramble(scramble(np.uint64(steps[at].id % EPOCH)) ^ np.uint64(key))
        rank = np.minimum(np.int64(mixed >> np.uint64(1)), RANKS - 1)
        if start <= rank < stop and steps[at].flags & LIVE:
            if out.shape[1]:
                out[0, count], out[1, count] = rank, steps[at].id
            count += 1
    return count
