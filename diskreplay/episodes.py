"""The `episodes` of a buffer, a view or a set of stores."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diskreplay import checks, conditions
from diskreplay.batch import Array, Episode
from diskreplay.sampling.population import Population
from diskreplay.sampling.window import Fields


class Episodes:
    """The episodes that have a live step. Iteration gives them oldest first; indexing is by id."""

    def __init__(self, run: Callable[[Callable[[Population], Any]], Any]) -> None:
        self._run = run

    def __len__(self) -> int:
        return self._run(lambda population: population.episode_count())

    def __iter__(self) -> Iterator[Episode]:
        for episode_id in self.ids().tolist():
            if (episode := self._read(episode_id, None, is_scan=True)) is not None:
                yield episode  # Others may have been evicted meanwhile.

    def __contains__(self, episode_id: object) -> bool:
        return self._run(lambda population: _record_of(population, episode_id) >= 0)

    def __getitem__(self, episode_id: int) -> Episode:
        return self.get(episode_id)

    def get(self, episode_id: int, *, fields: Fields = None) -> Episode:
        """An episode, with all of its fields or only some. `KeyError` if it is gone."""
        if (episode := self._read(episode_id, fields, is_scan=False)) is None:
            raise KeyError(f"there is no episode {episode_id!r}")
        return episode

    def ids(self) -> Array:
        """The episodes' ids, oldest first."""
        return self._run(lambda population: population.episode_ids())

    def find(self, where: Any) -> Array:
        """The ids of the episodes that meet a condition, such as "length>100", or all of a list.

        A key is one of the metadata, `length`, `return`, `ended`, `stream`, or a scalar or text
        field at the episode's first step. The operators are =, !=, <, <=, >, >= and ~ (contains).
        """
        chosen = conditions.checked(where)
        ids, doubt = self._run(lambda each: (each.match_episodes(chosen), each.doubt_about(chosen)))
        if doubt:
            warnings.warn(doubt, stacklevel=2)
        return ids

    def table(self) -> dict[str, Array]:
        """The `id`, `length`, `ended`, `stream` and `metadata` of each. Reads no step data.

        For a set of stores, the column `store` holds each one's address.
        """
        return self._run(lambda population: population.episode_table())

    def _read(self, episode_id: int, fields: Fields, is_scan: bool) -> Episode | None:
        def read(population: Population) -> Episode | None:
            record = _record_of(population, episode_id)
            return None if record < 0 else population.look_up_episode(record, fields, is_scan)

        return self._run(read)


def _record_of(population: Population, episode_id: object) -> int:
    wanted = checks.integer(episode_id)
    if wanted is None or not 0 <= wanted < 2**63:
        return -1
    return int(population.find_episodes(np.array([wanted]))[0])
