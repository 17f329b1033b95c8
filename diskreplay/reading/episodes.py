"""The `episodes` of a buffer, a view or a set of stores."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from diskreplay.base import checks, conditions
from diskreplay.batch import Array, Episode
from diskreplay.sampling.population import Population
from diskreplay.sampling.reading import Fields
from diskreplay.store.matcher import doubt_about
from diskreplay.store.population import StorePopulation


class Episodes:
    """The episodes of a buffer, a view, a set or a mix. Get it from their `episodes`.

    It holds every episode that still has a step. It supports `len`, iteration from the oldest, and,
    with an episode's id, `in` and indexing.
    """

    def __init__(self, run: Callable[[Callable[[Population], Any]], Any]) -> None:
        self._run = run

    def __len__(self) -> int:
        return self._run(lambda each: sum(part.episode_count() for part in each.parts.values()))

    def __iter__(self) -> Iterator[Episode]:
        for episode_id in self.ids().tolist():
            if (episode := self._read(episode_id, None, is_scan=True)) is not None:
                yield episode  # Others may have been evicted meanwhile.

    def __contains__(self, episode_id: object) -> bool:
        return self._run(lambda population: _record_of(population, episode_id) >= 0)

    def __getitem__(self, episode_id: int) -> Episode:
        return self.get(episode_id)

    def get(self, episode_id: int, *, fields: Fields = None) -> Episode:
        """Read an episode by its id, with all of its fields or only those in `fields`.

        Returns: the `Episode`.

        Raises: `KeyError` if the episode does not exist.
        """
        if (episode := self._read(episode_id, checks.reusable(fields), is_scan=False)) is None:
            raise KeyError(f"there is no episode {episode_id!r}")
        return episode

    def ids(self) -> Array:
        """List the episodes.

        Returns: their ids as int64, oldest first. In a set or a mix, they come store by store.
        """
        return self._run(lambda population: population.gather(StorePopulation.episode_ids))

    def find(self, where: str | Iterable[str]) -> Array:
        """Find the episodes that meet a condition, such as "length>100", or all those of a list.

        A condition is a key, an operator and a value. The key is one of the episode's metadata,
        `length`, `return`, `ended`, `stream`, or a scalar or text field, read at the episode's
        first step. The operators are `=`, `!=`, `<`, `<=`, `>`, `>=` and `~` (contains). The value
        is JSON if it parses, and otherwise text. An episode without the key does not match, and a
        key that no episode has gives a warning.

        Returns: the episodes' ids.

        Raises: `UsageError` for a malformed condition.
        """
        chosen = conditions.checked(where)

        def search(population: Population) -> tuple[Array, str | None]:
            ids = population.gather(lambda part: part.match_episodes(chosen))
            return ids, doubt_in(population, chosen)

        ids, doubt = self._run(search)
        if doubt:
            warnings.warn(doubt, stacklevel=2)
        return ids

    def table(self) -> dict[str, Array]:
        """Describe every episode, without reading any step data.

        Returns: the columns `id`, `length`, `ended`, `stream` and `metadata`, as a dict of arrays.
        A set or a mix adds `store`, the address of each episode's store.
        """
        return self._run(lambda population: population.episode_table())

    def _read(self, episode_id: int, fields: Fields, is_scan: bool) -> Episode | None:
        def read(population: Population) -> Episode | None:
            if (record := _record_of(population, episode_id)) < 0:
                return None
            look_up = partial(StorePopulation.look_up_episode, fields=fields, is_scan=is_scan)
            return population.episodes(np.array([record]), look_up)[0]

        return self._run(read)


def doubt_in(population: Population, where: conditions.Conditions) -> str | None:
    """A warning, if no episode has one of the conditions' keys."""
    return doubt_about([part.state for part in population.parts.values()], where)


def _record_of(population: Population, episode_id: object) -> int:
    wanted = checks.integer(episode_id)
    if wanted is None or not 0 <= wanted < 2**63:
        return -1
    return int(population.translate(np.array([wanted]), StorePopulation.find_episodes)[0])
