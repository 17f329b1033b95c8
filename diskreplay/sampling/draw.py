"""One draw on its way: it is chosen, read, and delivered to the connectors and the counts.

Each stage is given the population, as the locks may have been let go since the last.
"""

from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.sampling.population import Population
from diskreplay.sampling.reading import Reading
from diskreplay.sampling.requests import Request, Steps

_ONLY_IDS = Reading(fields=())


class Draw:
    """From one store or one set. Its places hold only while the lock does, and ids outlast that."""

    _ids: Array | None = None  # Of the steps that count, once they have been pinned.
    _parked: tuple[Array, list[Any]] | None = None

    def __init__(self, population: Population, request: Request, n: int, beta: Any) -> None:
        self._request, self._beta = request, beta
        self._chosen, self._weights = request.choose(population, n, beta)

    def keep(self, rows: Array) -> None:
        """Read only these rows, which are sorted."""
        self._chosen, self._weights = self._chosen[rows], self._weights[rows]

    def fetch(self, population: Population) -> list[Any]:
        """Start to download what a later `read` will need, and give the holds to wait for."""
        request, pool = self._request, population.draws.pool
        assert isinstance(request, Steps)
        holds = population.fetch(request.places(population, self._chosen), request.reading)
        # A pool's blocks must not leave before these steps are read.
        self._parked = population.read(self._chosen, _ONLY_IDS).ids, [holds, pool and pool.held]
        return holds

    def read(self, population: Population, postponed: list[Any] | None) -> None:
        """If `postponed` is a list, it gains the long decodings, which need no lock."""
        if self._parked:
            self._recall(population, self._parked[0])
        population.postponed = postponed
        try:
            self.drawn, self._places = self._request.read(population, self._chosen, self._weights)
        finally:
            population.postponed = self._parked = None

    def pin(self, population: Population, reserves: bool) -> None:
        """Call this before the steps can move. If it `reserves` them, they count against limits."""
        drawn = self.drawn
        if type(drawn) is list:
            self._ids = np.concatenate([episode.ids for episode in drawn])
        else:
            self._ids = (drawn.ids[:, drawn.burn_in :] if drawn.burn_in else drawn.ids).flatten()
        if reserves:
            population.reserve(self, self._ids)

    def has_lost_steps(self, population: Population) -> bool:
        assert self._ids is not None
        return bool((population.find(self._ids[self._ids >= 0]) < 0).any())

    def connect(self, population: Population) -> Any:
        return population.connect(self.drawn) if population.links else self.drawn

    def count(self, population: Population) -> None:
        """Count the uses, and remove the steps that have none left."""
        if self._ids is not None:
            population.reserve(self, None)
        population.count_uses(self._places, self._ids)

    def drop(self, population: Population) -> None:
        population.reserve(self, None)

    def _recall(self, population: Population, ids: Array) -> None:
        """Find the chosen steps again, with others in place of any that have gone since."""
        request, self._chosen = self._request, population.find(ids)
        assert isinstance(request, Steps)
        if (is_lost := ~population.is_whole(self._chosen, request.reach)).any():
            others = request.choose(population, int(is_lost.sum()), self._beta)
            self._chosen[is_lost], self._weights[is_lost] = others
            if not request.replace and len(np.unique(self._chosen)) < len(ids):
                self._chosen, self._weights = request.choose(population, len(ids), self._beta)
