"""Uniform and prioritized draws.

Both propose steps and reject the ineligible, which leaves the rest in their true proportions.
When too few are accepted they list the eligible steps and draw from that list.
"""

from collections.abc import Callable

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import NotEnoughData
from diskreplay.index.sum_tree import PriorityTree, relative_weights
from diskreplay.native.rng import fractions, integers
from diskreplay.sampling.picker import Picker


def draw_uniform(picker: Picker, generator: Array) -> None:
    lo, hi, size, members = picker.scope

    def propose(count: int) -> Array:
        if members is None:
            return integers(generator, lo, hi, count)
        return members[integers(generator, 0, size, count)]

    if not by_rejection(picker, propose):
        pool = picker.eligible()
        from_pool(picker, generator, pool, np.ones(len(pool)))


def draw_prioritized(picker: Picker, generator: Array, tree: PriorityTree) -> None:
    def propose(count: int) -> Array:
        candidates = tree.find(fractions(generator, count) * tree.total)
        if picker.scope.size == len(picker.index):
            return candidates
        return np.where(picker.scope.holds(candidates), candidates, -1)

    if tree.total == 0 or not by_rejection(picker, propose):
        from_positive_masses(picker, generator, tree.leaves.take)


def from_positive_masses(
    picker: Picker, generator: Array, masses: Callable[[Array], Array]
) -> None:
    eligible = picker.eligible()
    pool = eligible[masses(eligible) > 0]
    if len(eligible) and not len(pool):
        raise NotEnoughData("every eligible step has priority 0; raise some, or the eps")
    from_pool(picker, generator, pool, masses(pool))


def importance_weights(tree: PriorityTree, positions: Array, beta: float, by_batch: bool) -> Array:
    masses = tree.leaves.take(positions)
    return relative_weights(masses.min() if by_batch else tree.least, masses, beta)


def choose(generator: Array, available: int, count: int, replace: bool) -> Array:
    """`count` numbers below `available`, equally likely."""
    if replace:
        return integers(generator, 0, available, count)
    return fractions(generator, available).argsort(kind="stable")[:count]


def by_rejection(picker: Picker, propose: Callable[[int], Array]) -> bool:
    """Try until that has cost about as much as listing the eligible steps would."""
    count, tried = len(picker.picked), 0
    budget = 8 * count + picker.scope.size // 16
    if picker.reach.full:  # Starts near an episode's end will fail; spares save a second round.
        count += count // 4 + 4
    while True:
        picker.offer(propose(count))
        tried += count
        if not picker.missing or tried >= budget:
            return not picker.missing
        count = min(2 * picker.missing * tried // (picker.filled + 1) + 8, budget)


def from_pool(picker: Picker, generator: Array, pool: Array, masses: Array) -> None:
    picker.require(pool)
    while picker.missing:
        left = np.flatnonzero(picker.turns_left(pool) > 0)
        edges = np.cumsum(masses[left])
        found = np.searchsorted(
            edges, fractions(generator, 2 * picker.missing) * edges[-1], "right"
        )
        picker.offer(pool[left[np.minimum(found, len(left) - 1)]])
