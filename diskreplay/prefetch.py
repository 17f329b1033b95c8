"""An endless stream of batches, drawn ahead on a thread.

From a bucket, a draw is made in two halves. The first chooses its steps and starts their requests.
The second, several batches later, reads what has arrived. No lock is held in between.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import repeat
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from diskreplay.backends.backend import Hold
from diskreplay.batch import Array, Batch
from diskreplay.errors import Error
from diskreplay.sampling.population import Draw, Population
from diskreplay.sampling.sampler import choose_steps
from diskreplay.sampling.window import Reach


class BatchRequest(NamedTuple):
    """One kind of batch from one source.

    Attributes:
        take: a `Take` that also accepts `choose`, which stands in for `choose_steps`.
        run: calls a function with the source's population.
        deliver: makes a draw with a function, runs the connectors and counts the uses.
    """

    n: int
    take: Callable[..., Any]
    run: Callable[[Callable[[Population], Any]], Any]
    deliver: Callable[[Callable[[Population], Draw]], Batch]

    def draw(self) -> Batch:
        return self.deliver(lambda population: population.draw(self.n, self.take))


class _Choice(NamedTuple):
    ids: Array
    weights: Array
    blocks: object  # Keeps a pool's blocks from leaving before these steps are read.


class _Plan:
    """A batch whose steps are chosen, and on their way."""

    def __init__(self, request: BatchRequest) -> None:
        self._request = request
        self._choices: list[_Choice] = []
        self._holds: list[Hold] = []
        self._counts: Any = None
        # If planning fails, the whole draw is made in its turn, and raises there if it has to.
        with suppress(Error):
            request.run(self._begin)

    def finish(self) -> Batch:
        request = self._request
        if self._counts is None:
            return request.draw()
        for hold in self._holds:
            hold.wait()

        def draw(population: Population) -> Draw:
            take = partial(request.take, choose=partial(_recall, iter(self._choices)))
            return population.draw_planned(self._counts, take)

        return request.deliver(draw)

    def _begin(self, population: Population) -> None:
        self._choices = []
        with ExitStack() as stack:
            for store in population.stores():
                stack.enter_context(store.only_holding(self._holds))
            take = partial(self._request.take, choose=self._note)
            self._counts = population.plan(self._request.n, take)

    def _note(self, population: Population, *arguments: Any) -> tuple[Array, Array]:
        places, weights = choose_steps(population, *arguments)
        ids = population.read_steps(places[:, None], []).ids[:, 0]
        pool = population.draws.pool
        self._choices.append(_Choice(ids, weights, pool and pool.held))
        return places, weights


def _recall(
    choices: Iterator[_Choice], population: Population, n: int, reach: Reach, *rest: Any
) -> tuple[Array, Array]:
    """The steps that were chosen, with others in place of any that have gone since."""
    (ids, weights, _), replace = next(choices), rest[0]
    places = population.find(ids)
    if not (is_lost := ~population.is_whole(places, reach)).any():
        return places, weights
    weights = weights.copy()
    places[is_lost], weights[is_lost] = choose_steps(population, int(is_lost.sum()), reach, *rest)
    is_valid = replace or len(np.unique(places)) == n
    return (places, weights) if is_valid else choose_steps(population, n, reach, *rest)


def prefetched(request: BatchRequest, depth: int) -> Generator[Batch, None, None]:
    """Keeps up to `depth` batches ahead. An error is raised where its batch would have come."""
    while True:
        if not depth:
            yield request.draw()
        elif request.run(_gains_by_planning):
            yield from _until_fork(partial(next, _planned(request, depth)), 1)
        else:
            yield from _until_fork(request.draw, depth)


def drawn_ahead(draw: Callable[[], Batch], depth: int) -> Generator[Batch, None, None]:
    """As `prefetched`, for a draw that cannot be made in halves."""
    while True:
        yield from _until_fork(draw, depth) if depth else [draw()]


def _gains_by_planning(population: Population) -> bool:
    """Under `max_uses` or a rate limit, a draw depends on the ones before it being complete."""
    stores = population.stores()
    is_remote = not all(store.backend.is_local for store in stores)
    return is_remote and not any(store.quota is not None or store.limiter for store in stores)


def _planned(request: BatchRequest, depth: int) -> Iterator[Batch]:
    """The halves always alternate in the same way, so that timing changes no draw."""
    plans: deque[_Plan] = deque()
    while True:
        plans.extend(map(_Plan, repeat(request, depth - len(plans))))
        yield plans.popleft().finish()


def _until_fork(draw: Callable[[], Batch], depth: int) -> Generator[Batch, None, None]:
    """A forked child has no thread, and the batches that are ready are its parent's."""
    ready: SimpleQueue[Batch | BaseException] = SimpleQueue()
    wanted: SimpleQueue[None] = SimpleQueue()  # Unlike a semaphore, it is safe after a fork.
    process, is_stopped = os.getpid(), False

    def produce() -> None:
        try:
            while True:
                wanted.get()
                if is_stopped:
                    return
                ready.put(draw())
        except BaseException as error:
            ready.put(error)

    for _ in range(depth):
        wanted.put(None)
    threading.Thread(target=produce, name="diskreplay-prefetch", daemon=True).start()
    try:
        while os.getpid() == process:
            if isinstance(batch := ready.get(), BaseException):
                raise batch
            wanted.put(None)
            yield batch
    finally:
        is_stopped = True
        wanted.put(None)
