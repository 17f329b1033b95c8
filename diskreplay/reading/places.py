"""Where steps lie in their episodes, for `shift` and `describe`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.index.records import ADDED, EPOCH
from diskreplay.index.rosters import Places
from diskreplay.sampling.population import SHIFT, Population


def shifted(ids: Array, by: Array, population: Population) -> Array:
    result = np.full(ids.size, -1)
    for part, tag, rows, positions in _by_store(population, ids):
        targets = _places(part, positions).shifted(by.ravel()[rows])
        result[rows] = part.index.describe(targets).ids | tag
    return result.reshape(ids.shape)


def described(ids: Array, population: Population) -> dict[str, Array]:
    step, remaining, age = np.full((3, ids.size), -1)
    priority = np.full(ids.size, np.nan)
    for part, _, rows, positions in _by_store(population, ids):
        _, step[rows], remaining[rows], _ = _places(part, positions)
        # A rewind or a crash makes ids skip whole epochs, and nothing less.
        age[rows] = (part.index.counters[ADDED] - 1 - ids.ravel()[rows]) % EPOCH
        priority[rows] = part.index.priorities.read(positions)
    found = {"step": step, "remaining": remaining, "age": age, "priority": priority}
    return {name: values.reshape(ids.shape) for name, values in found.items()}


def _places(part: Any, positions: Array) -> Places:
    """A queue's spent steps are still in the index, but its writer cannot `get` them."""
    return part.state.rosters.places(positions, part.state.recent_uses.unspent_positions())


def _by_store(population: Population, ids: Array) -> Iterator[tuple[Any, int, Any, Array]]:
    """Each store's part and tag, which of the flattened ids are its own, and their positions."""
    places = population.find(flat := ids.ravel())
    if population.index is not None and places.min(initial=0) >= 0:
        yield population, 0, slice(None), places
        return
    if (gone := (places < 0) & ((flat != -1) | (ids.ndim < 2))).any():
        raise KeyError(f"there is no step with id {flat[gone][0]}")
    for number in np.unique(places[places >= 0] >> SHIFT).tolist():
        rows = np.flatnonzero(places >> SHIFT == number)
        yield population.parts[number], number << SHIFT, rows, places[rows] - (number << SHIFT)
