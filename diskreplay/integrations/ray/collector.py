"""What runs in each actor: one writer, and the environments that feed it."""

import sys
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from diskreplay.base.urls import shown_url
from diskreplay.buffer import Buffer
from diskreplay.errors import explaining_failures
from diskreplay.integrations.ray.restarts import reopened


@dataclass(frozen=True)
class Recipe:
    """`import_path` is the driver's, so that a policy's module is found as it is there.
    `options` are for `dr.open`."""

    env_id: str
    url: str = field(repr=False)
    envs: int
    seed: int | None
    policy: Any
    options: dict[str, Any] = field(repr=False)
    import_path: tuple[str, ...]


class Collector:
    """Counts are of the steps that the store was ever given, so they carry over a restart.

    `commit` and `stop` are called on a second thread, while `run` is under way.
    """

    _buffer: Buffer

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._added = 0
        self._stopping = threading.Event()
        self._closing = threading.Lock()
        self._is_open = False
        sys.path += [folder for folder in recipe.import_path if folder not in sys.path]

    def open(self, is_restart: bool) -> int:
        """Become the store's writer. Returns its count."""
        from diskreplay.integrations.gymnasium import make_env, rollout, wrappers

        recipe = self._recipe
        with self._explaining():  # A wrong name must fail before any store is made.
            if recipe.policy is not None:
                rollout.load_policy(recipe.policy)
            with make_env(recipe.env_id) as env:
                spaces = env.observation_space, env.action_space
        options = recipe.options | {"seed": recipe.seed, "flush_every": None}
        open_store = partial(wrappers.open_for, recipe.url, *spaces, **options)
        self._buffer, self._is_open = reopened(open_store) if is_restart else open_store(), True
        self._added = self._buffer.stats()["added"]
        return self._added

    def run(self, goal: int) -> int:
        """Collect up to this count, or until stopped, and close the store. Returns the count."""
        from diskreplay.integrations.gymnasium import collect

        recipe, start = self._recipe, self._added

        def note(done: int, total: int) -> None:
            self._added = start + done

        try:
            if start < goal:
                settings = goal - start, recipe.envs, recipe.seed, recipe.policy
                stop = self._stopping.is_set
                with self._explaining():
                    collect(recipe.env_id, self._buffer, *settings, progress=note, stop=stop)
        finally:
            with self._closing:
                self._buffer.close()
                self._is_open = False
        return self._added

    def commit(self) -> int:
        """Returns a count that is durable."""
        with self._closing:
            added = self._added
            if self._is_open:
                self._buffer.flush()
            return added

    def stop(self) -> None:
        self._stopping.set()

    def _explaining(self) -> AbstractContextManager[None]:
        """The driver may not be able to import the error that a policy raises."""
        return explaining_failures(f"the collector of {shown_url(self._recipe.url)}")
