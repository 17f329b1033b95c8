"""Seeing one collector through its share of the steps, however often it dies."""

import logging
import threading
import time
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from diskreplay.base.urls import shown_url
from diskreplay.errors import CorruptionError, Error, StorageError
from diskreplay.integrations.ray.collector import Collector, Recipe

POLL_SECONDS = 0.2

_MOST_FRUITLESS_TRIES = 4

_logger = logging.getLogger("diskreplay")


class Supervisor:
    """`done` counts the acknowledged steps: those that the collector is known to have committed."""

    def __init__(
        self,
        recipe: Recipe,
        steps: int,
        flush_every: float,
        actor_options: dict[str, Any],
        stopping: threading.Event,
    ) -> None:
        self.done = 0
        self._recipe, self._steps, self._flush_every = recipe, steps, flush_every
        self._actor_options, self._stopping = actor_options, stopping
        self._name = shown_url(recipe.url)
        self._start: int | None = None  # The store's count before this run.

    def run(self) -> None:
        tries = 0
        while not self._stopping.is_set():
            before = self.done
            try:
                return self._try()
            except (RayError, StorageError) as error:
                tries = 1 if self.done > before else tries + 1
                cause = str(error).strip().splitlines()[0]
                if tries == _MOST_FRUITLESS_TRIES:
                    raise Error(
                        f"the collector of {self._name} died {tries} times without committing a "
                        f"step. The last time: {cause}"
                    ) from error
                _logger.warning("restarting the collector of %s: %s", self._name, cause)
        return None

    def _try(self) -> None:
        options = {"num_cpus": 1, **self._actor_options, "max_concurrency": 2, "max_restarts": 0}
        actor: Any = ray.remote(Collector).options(**options).remote(self._recipe)
        try:
            opening = actor.open.remote(is_restart=self._start is not None)
            while not _is_ready(opening):  # The cluster may have no room for it yet.
                if self._stopping.is_set():
                    return
            self._follow(actor, self._resume_at(_result(opening)))
        finally:
            ray.kill(actor)

    def _resume_at(self, count: int) -> int:
        """Go on from what the store holds, which may be more than was acknowledged."""
        self._start = count if self._start is None else self._start
        if count < self._start + self.done:
            raise CorruptionError(
                f"{self._name} was given {self._start + self.done} steps, but its restarted "
                f"collector finds {count}. On a cluster, every node must see the same stores: "
                "use a bucket or a shared file system"
            )
        self.done = count - self._start
        return self._start

    def _follow(self, actor: Any, start: int) -> None:
        running = actor.run.remote(start + self._steps)
        committed_at = time.monotonic()
        while not _is_ready(running):
            if self._stopping.is_set():
                actor.stop.remote()
            elif time.monotonic() - committed_at >= self._flush_every:
                committed_at = time.monotonic()
                self.done = _result(actor.commit.remote()) - start
        self.done = _result(running) - start


def _is_ready(call: Any) -> bool:
    return bool(ray.wait([call], timeout=POLL_SECONDS)[0])


def _result(call: Any) -> int:
    """Raises what the call raised. Any `RayError` that is left is the actor's death."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        raise error.cause from error
