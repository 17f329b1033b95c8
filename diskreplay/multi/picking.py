"""The samplers over several stores.

A *place* is a position tagged with its store's number. Candidates are proposed over the whole set
and rejected over the whole set, so a store's share of a batch follows its eligible steps.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.sum_tree import relative_weights
from diskreplay.multi.numbering import SHIFT, Parts, joined, split, tagged
from diskreplay.native.rng import fractions
from diskreplay.options import Epochs, Prioritized, Sampler
from diskreplay.sampling import ranks
from diskreplay.sampling.groups import Groups
from diskreplay.sampling.picker import Picker
from diskreplay.sampling.reach import Reach, whole
from diskreplay.sampling.sampler import Drawer
from diskreplay.sampling.samplers import by_rejection, from_pool, from_positive_masses
from diskreplay.sampling.scope import Scope


class SetPicker(Picker):
    """A `Picker` of places. Readers count no uses."""

    def __init__(self, parts: Parts, count: int, reach: Reach, replace: bool) -> None:
        self.indexes = {number: part.store.state.index for number, part in parts.items()}
        self.scopes = {number: part.scope for number, part in parts.items()}
        size = sum(scope.size for scope in self.scopes.values())
        self.scope = Scope(0, size, size)
        self.reach, self.replace, self.max_uses, self.is_limited = reach, replace, 0, not replace
        if size == 0 or (not replace and count > size):
            raise self._shortage(count, size)
        self.picked, self.filled = np.empty(count, np.int64), 0

    def offer(self, candidates: Array) -> int:
        good = np.zeros(len(candidates), bool)
        for number, rows, positions in split(candidates):
            if number >= 0:
                is_whole = whole(self.indexes[number], positions, self.reach)
                good[rows] = is_whole & self.scopes[number].holds(positions)
        rows = np.flatnonzero(good)
        if not self.replace:
            rows = np.sort(rows[np.unique(candidates[rows], return_index=True)[1]])
            rows = rows[~np.isin(candidates[rows], self.picked[: self.filled])]
        rows = rows[: self.missing]
        self.picked[self.filled : self.filled + len(rows)] = candidates[rows]
        self.filled += len(rows)
        return len(candidates) if self.missing else int(rows.max(initial=-1)) + 1

    def eligible(self) -> Array:
        def of(number: int) -> Array:
            positions = self.scopes[number].positions(self.indexes[number])
            return tagged(number, positions[whole(self.indexes[number], positions, self.reach)])

        return joined(map(of, self.scopes))

    def places(self, ids: Array) -> Array:
        """Each id's place, or -1 if it is gone."""
        places = np.full(len(ids), -1)
        for number, rows, own in split(ids):
            if number in self.indexes:
                places[rows] = tagged(number, self.indexes[number].find(own))
        return places

    def ceiling(self) -> dict[int, int]:
        return {number: index.next_id for number, index in self.indexes.items()}

    def ranked(self, key: int, ceiling: dict[int, int], start: int, stop: int) -> Array:
        """Stores share their own ids, so each ranks them by a key of its own."""
        found = [np.empty((2, 0), np.int64)]
        for number, index in self.indexes.items():
            own = key ^ (number << SHIFT), ceiling.get(number, 0)
            found.append(ranks.ranked(index, self.scopes[number], *own, start, stop))
            found[-1][1] = tagged(number, found[-1][1])
        return np.concatenate(found, axis=1)


class SetDrawer(Drawer):
    def draw(self, picker: Any, sampler: Sampler, beta: float | None) -> Array:
        if isinstance(sampler, Prioritized):
            masses, least = _draw_prioritized(picker, self.generator, sampler)
            beta = self._annealed(sampler) if beta is None else beta
            self.calls += 1
            least = masses.min() if sampler.normalize == "batch" else least
            return relative_weights(least, masses, beta)
        if isinstance(sampler, Epochs):
            self._pass = self._shuffler.draw(picker, self.generator, self._pass)
        else:
            _draw_uniform(picker, self.generator)
        return np.ones(len(picker.picked), np.float32)


def _draw_uniform(picker: SetPicker, generator: Array) -> None:
    def span(scope: Scope) -> int:
        return scope.hi - scope.lo if scope.members is None else scope.size

    def locate(number: int, shares: Array) -> Array:
        scope = picker.scopes[number]
        offsets = np.minimum((shares * span(scope)).astype(np.int64), span(scope) - 1)
        return scope.lo + offsets if scope.members is None else scope.members[offsets]

    spans = {number: span(scope) for number, scope in picker.scopes.items() if scope.size}
    if not by_rejection(picker, _proposer(generator, spans, locate)):
        pool = picker.eligible()
        from_pool(picker, generator, pool, np.ones(len(pool)))


def _draw_prioritized(
    picker: SetPicker, generator: Array, sampler: Prioritized
) -> tuple[Array, float]:
    """Returns the mass of each step drawn, and the least positive one in any store."""
    trees = {
        number: index.priorities.tree(sampler.alpha, sampler.eps)
        for number, index in picker.indexes.items()
        if len(index)
    }

    def locate(number: int, shares: Array) -> Array:
        return trees[number].find(shares * trees[number].total)

    def masses(places: Array) -> Array:
        result = np.empty(len(places))
        for number, rows, positions in split(places):
            result[rows] = trees[number].leaves[positions]
        return result

    totals = {n: tree.total for n, tree in trees.items() if tree.total and picker.scopes[n].size}
    if not totals or not by_rejection(picker, _proposer(generator, totals, locate)):
        from_positive_masses(picker, generator, masses)
    return masses(picker.picked), min(tree.least for tree in trees.values())


def _proposer(
    generator: Array, masses: dict[int, Any], locate: Callable[[int, Array], Array]
) -> Callable[[int], Array]:
    """Proposes a store in proportion to its mass, and then a position in it."""
    numbers, sizes = np.array(list(masses)), np.array(list(masses.values()), np.float64)
    edges = np.cumsum(sizes / sizes.max())

    def propose(count: int) -> Array:
        chosen = np.searchsorted(edges[:-1], fractions(generator, count) * edges[-1], "right")
        shares, places = fractions(generator, count), np.empty(count, np.int64)
        for number, rows, _ in split(numbers[chosen] << SHIFT):
            places[rows] = tagged(number, locate(number, shares[rows]))
        return places

    return propose


class SetGroups(Groups):
    """Groups of places. A value that several stores hold is one group, store after store."""

    def __init__(self, stores: dict[int, Groups]) -> None:
        super().__init__()
        codes = []
        for groups in stores.values():
            values = list(groups.numbers)
            own = groups.codes[groups.members[groups.edges[:-1]]].tolist()
            shared = [self.numbers.setdefault(values[at], len(self.numbers)) for at in own]
            codes.append(np.repeat(np.array(shared, np.int64), np.diff(groups.edges)))
        places = joined(tagged(number, groups.members) for number, groups in stores.items())
        self.members = places[joined(codes).argsort(kind="stable")]
        self.edges = np.append(0, np.cumsum(np.bincount(joined(codes))))
