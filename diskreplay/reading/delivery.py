"""Taking a draw through its stages, at once or with the locks let go in between."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from diskreplay.errors import Error
from diskreplay.kernels.signals import Shield
from diskreplay.sampling.cursor import Lead
from diskreplay.sampling.population import Population
from diskreplay.sampling.requests import Request
from diskreplay.sampling.turns import Turn
from diskreplay.store import connectors
from diskreplay.store.writing.limiter import Held

# Calls a function with a source's population, under every lock that it needs.
Run = Callable[[Callable[[Population], Any]], Any]

_SHIELD = Shield()


class Order(NamedTuple):
    """What is asked of a source."""

    run: Run
    request: Request
    n: int
    beta: Any


class Undelivered:
    """A draw that has outlived its hold on the locks. Until it is delivered, it has not counted."""

    def __init__(self, population: Population, draw: Any, before: object) -> None:
        self._draw, self._before, self._after = draw, before, population.mark()
        self.lead = Lead(())  # Of a draw that is made ahead.
        self.holds: list[Any] = []
        self.postponed: list[Any] = []

    @property
    def drawn(self) -> Any:
        """What has been read from a store, as it is before any connector."""
        return self._draw.drawn

    def read(self, population: Population, may_postpone: bool = True) -> None:
        self._draw.read(population, self.postponed if may_postpone else None)
        self._draw.pin(population, reserves=True)

    def decode(self) -> bool:
        """False if a chunk is damaged. A read under the lock then gets past it, or names it."""
        postponed, self.postponed = self.postponed, []
        return all(work.run() < 0 for work in postponed)

    def deliver(self, population: Population) -> Any:
        """None, and it is dropped, if connectors would look for steps that have gone."""
        try:
            if not (population.links and self._draw.has_lost_steps(population)):
                return _delivered(population, self._draw)
        except BaseException:
            self.drop(population)
            raise
        return self.drop(population)

    def drop(self, population: Population) -> None:
        """Release its steps. Unless another draw has come since, it is as if it was never made."""
        self._draw.drop(population)
        if population.mark() == self._after and not self.lead.is_stale:
            population.rewind(self._before)


def drawn(run: Run, request: Request, n: int, beta: Any, turn: Turn | None = None) -> Any:
    """Choose and read, run the connectors, and only then count the uses."""
    since, may_postpone = None, True
    while True:
        try:
            with _SHIELD:
                result = run(partial(_draw, request, n, beta, turn, may_postpone))
                if type(result) is not Undelivered:
                    return result
                if (result := run(result.deliver if result.decode() else result.drop)) is not None:
                    return result
                may_postpone = False
        except Held as held:  # By a rate limit.
            held.wait(since := since or time.monotonic())


def read_ahead(order: Order, may_postpone: bool, population: Population) -> Undelivered:
    before = population.mark()
    try:
        ahead = Undelivered(population, population.choose(*order[1:]), before)
    finally:
        population.release()
    ahead.read(population, may_postpone)
    return ahead


def fetch_ahead(order: Order, population: Population) -> Undelivered:
    """Choose, and start the downloads. `Undelivered.read` comes once they have arrived."""
    before, draw = population.mark(), population.choose(*order[1:])
    ahead = Undelivered(population, draw, before)
    with suppress(Error):  # The read will meet it again.
        ahead.holds = draw.fetch(population)
    return ahead


def _draw(
    request: Request,
    n: int,
    beta: Any,
    turn: Turn | None,
    may_postpone: bool,
    population: Population,
) -> Any:
    before, links = population.before, population.links
    try:
        if turn:
            population.seek(turn)
        draw = population.choose(request, n, beta)
        if turn and turn.rows:
            draw.keep(np.array(turn.rows))
    finally:
        if population.quota is not None or population.is_mixed:
            population.release()
    postponed: list[Any] = []
    draw.read(population, postponed if may_postpone and not links else None)
    if not (postponed or links or population.is_mixed):
        draw.count(population)
        return draw.drawn
    draw.pin(population, reserves=bool(postponed))
    if not postponed:
        return _delivered(population, draw)
    undelivered = Undelivered(population, draw, before)
    undelivered.postponed = postponed
    return undelivered


def _delivered(population: Population, draw: Any) -> Any:
    with connectors.atomic(population.links):
        result = draw.connect(population)
        draw.count(population)
    return result
