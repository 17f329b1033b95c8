"""Hindsight experience replay: pretending that what was achieved was the goal."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch, Episode
from diskreplay.connectors import observations, trees
from diskreplay.connectors.config import Configurable, register
from diskreplay.errors import UsageError
from diskreplay.reading.source import whole
from diskreplay.store.connectors import SCORERS, Undo, restorer


@register
class HindsightGoals(Configurable):
    """Relabels sampled steps with goals that were achieved, for hindsight experience replay.

    It changes the desired goal in `obs` and `next_obs`, and recomputes `reward`. Only the batch
    changes, never the store. The batch gains the field `relabeled`, which is true for those steps.
    In a sequence, the steps of an episode share one goal, achieved at or after the last of them.

    Args:
        strategy: "future" picks uniformly among the goals achieved by this step and later ones.
            "final" takes the goal achieved by the episode's newest step.
        probability: the share of samples to relabel. By default it is 0.8 for "future" and 1 for
            "final".
        reward_fn: maps `[n, ...]` achieved and desired goals to `[n]` rewards. By default the
            reward is 0 within a Euclidean distance of `tolerance`, and otherwise -1.
        achieved, desired: the keys of the two goals in `obs` and `next_obs`.
        seed: seeds the choice of goals.
    """

    def __init__(
        self,
        strategy: str = "future",
        probability: float | None = None,
        *,
        reward_fn: Callable[[Array, Array], Any] | None = None,
        tolerance: float = 0.05,
        achieved: str = "achieved_goal",
        desired: str = "desired_goal",
        seed: int = 0,
    ) -> None:
        self.strategy = checks.one_of("strategy", strategy, ("future", "final"))
        if probability is None:
            probability = 0.8 if strategy == "future" else 1.0
        self.probability = checks.number("probability", probability, 0, 1)
        if not (reward_fn is None or callable(reward_fn)):
            raise UsageError(f"reward_fn must be callable, not {reward_fn!r}")
        self.reward_fn = reward_fn
        self.tolerance = checks.number("tolerance", tolerance)
        self.achieved = observations.field_name("achieved", achieved)
        self.desired = observations.field_name("desired", desired)
        self.seed = checks.seed(seed)
        self._calls = 0
        self._reader: Any = None

    def bind(self, reader: Any) -> None:
        """Keeps a reader of the store, from which goals are read. `use` calls it."""
        self._reader = whole(reader)  # A goal may lie outside a view that is mixed.

    def state_dict(self) -> dict[str, Any]:
        """Gives the random state: the seed and the number of batches relabeled so far."""
        return {"seed": self.seed, "calls": self._calls}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the random state from a `state_dict`.

        Raises: `UsageError` if the state is not that of a `HindsightGoals`.
        """
        seed, calls = trees.unpack(state, "seed", "calls")
        self.seed, self._calls = checks.seed(seed), checks.whole("calls", calls, least=0)

    def __savepoint__(self) -> Undo:
        return restorer(self, "seed", "_calls")

    def __call__(self, batch: Batch) -> Batch:
        self._check(batch)
        real = batch.ids >= 0
        ids, goal_ids = batch.ids[real], self._choose(batch, real)
        chosen = np.zeros(real.shape, bool)
        chosen[real] = goal_ids >= 0
        if chosen.any():
            goals = self._reader.get(goal_ids[goal_ids >= 0], fields=self._outcome)[self._outcome]
            if "reward" in batch:
                rewards = self._rewards(batch, ids[goal_ids >= 0], goals)
                # An earlier curiosity's bonus is part of the reward that is being replaced.
                if vars(batch).get(SCORERS) and "intrinsic_reward" in batch:
                    rewards = rewards + batch["intrinsic_reward"][chosen].ravel()
                _fill(batch, "reward", chosen, rewards, ())
            for name in (f"obs/{self.desired}", f"next_obs/{self.desired}"):
                if name in batch:
                    _fill(batch, name, chosen, goals, goals.shape[1:])
        batch["relabeled"] = chosen
        self._calls += 1
        return batch

    @property
    def _outcome(self) -> str:
        """What a step achieved shows in the observation after it."""
        return f"next_obs/{self.achieved}"

    def _check(self, batch: Any) -> None:
        if self._reader is None or getattr(batch, "ids", None) is None:
            raise UsageError("HindsightGoals relabels draws: pass it to use(), with on='sample'")
        if observations.has_offsets(batch, "reward"):
            raise UsageError("HindsightGoals cannot recompute 'reward' with offsets; use n_step")
        goals = f"obs/{self.desired}", f"next_obs/{self.desired}"
        if any(observations.is_rescaled(batch, name) for name in goals):
            raise UsageError(
                "HindsightGoals writes unscaled goals; use it before NormalizeObservations"
            )
        schema, shapes = self._reader.schema, set()
        for name in (self._outcome, f"obs/{self.desired}"):
            if name not in schema:
                raise UsageError(
                    f"HindsightGoals needs a field {name!r} (the store has {', '.join(schema)})"
                )
            shapes.add(schema[name].shape)
        if len(shapes) > 1 or None in next(iter(shapes)):
            raise UsageError(f"achieved and desired goals need one fixed shape, not {shapes}")

    def _choose(self, batch: Batch, real: Array) -> Array:
        """For each real step, the id of the step whose outcome becomes its goal, or -1."""
        places, ends = _laid_out(self._reader.describe(batch.ids[real]), batch.episode_ids[real])
        # Steps of one draw and one episode form a run, which gets one goal.
        draws = np.nonzero(real)[0] if real.ndim > 1 else np.arange(len(places))
        draws = np.zeros_like(draws) if isinstance(batch, Episode) else draws
        _, first, runs = np.unique(draws * (ends.max(initial=0) + 1) + ends, True, True)
        latest = np.zeros(len(first), np.int64)
        np.maximum.at(latest, runs, places)
        ends = ends[first]
        # Mixing in what was drawn sets apart the copies in loader workers, which start from the
        # same state. Ids would not do: those of new steps differ after a rewind.
        drawn = zlib.crc32(latest.astype("<i8").tobytes())
        generator = np.random.default_rng([self.seed, self._calls, drawn])
        targets = generator.integers(latest, ends) if self.strategy == "future" else ends - 1
        is_relabeled = generator.random(len(targets)) < self.probability
        goal_ids = self._reader.shift(batch.ids[real], targets[runs] - places)
        return np.where(is_relabeled[runs], goal_ids, -1)

    def _rewards(self, batch: Batch, ids: Array, goals: Array) -> Array:
        """The discounted sum over each step's window, as the store makes it."""
        offsets = {self._outcome: range(batch.n_step)}
        window = self._reader.get(ids, offsets=offsets, fields=self._outcome)
        valid = window.valid[self._outcome]
        rows, delays = np.nonzero(valid)
        rewards = self._reward(window[self._outcome][valid], goals[rows])
        return np.bincount(rows, rewards * batch.gamma ** delays.astype(float), len(ids))

    def _reward(self, achieved: Array, desired: Array) -> Array:
        if self.reward_fn is None:
            gaps = (achieved.astype(np.float64) - desired).reshape(len(achieved), -1)
            return (np.linalg.norm(gaps, axis=1) <= self.tolerance) - 1.0
        rewards = self.reward_fn(achieved, desired)
        rewards = checks.numbers("the result of reward_fn", rewards, "biuf", "numbers")
        if rewards.shape not in ((len(achieved),), (len(achieved), 1)):
            raise UsageError(f"reward_fn gave shape {rewards.shape} for {len(achieved)} goals")
        return rewards.ravel()


def _laid_out(about: Mapping[str, Array], episode_ids: Array) -> tuple[Array, Array]:
    """Where some described steps are, and where their episodes stop, if those lie end to end."""
    _, one_step, episodes = np.unique(episode_ids, return_index=True, return_inverse=True)
    ends = (about["step"] + 1 + about["remaining"])[one_step].cumsum()[episodes]
    return ends - 1 - about["remaining"], ends


def _fill(batch: Batch, name: str, chosen: Array, values: Array, shape: tuple[int, ...]) -> None:
    """Write each chosen step's value, into every frame of its stack or offsets."""
    target = batch[name]
    frames = target.shape[chosen.ndim : target.ndim - len(shape)]
    if name == "reward" and np.prod(frames) != 1:
        raise UsageError(f"HindsightGoals needs one reward a step, not shape {frames}")
    if target.dtype.kind != "f" and not np.array_equal(values.astype(target.dtype), values):
        raise UsageError(f"field {name!r} is {target.dtype}, which cannot hold its new values")
    target[chosen] = values.reshape(len(values), *(1,) * len(frames), *shape)
