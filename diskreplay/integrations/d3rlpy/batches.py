"""A store's steps in d3rlpy's types, with the values that its own buffer would give.

There, a terminal step's next observation and next action are zeros, and the last step of any other
episode is no transition, as it has no next action.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from d3rlpy.dataset import Episode, TrajectoryMiniBatch, Transition, TransitionMiniBatch

import diskreplay as dr
from diskreplay.batch import Array, leaves
from diskreplay.schema.field import varies
from diskreplay.schema.nesting import is_under

_MOST_FRUITLESS_DRAWS = 100


class Lazy(Sequence[Any]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, make: Callable[[int], Any], count: int) -> None:
        self._make, self._range = make, range(count)

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._range[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)

    def __iter__(self) -> Iterator[Any]:
        return map(self._make, self._range)


class Reader:
    """Several observations, from a dict or a tuple, become a list in the order of the schema."""

    def __init__(self, source: Any) -> None:
        self._source, schema = source, source.schema
        if not schema:
            raise dr.NotEnoughData("the store has no steps yet")
        self.observed = [name for name in schema if is_under(name, "obs")]
        for name in [*(self.observed or ["obs"]), "action", "reward"]:
            if name not in schema or varies(schema[name]):
                raise dr.UsageError(
                    f"d3rlpy needs a field {name!r} of numbers in a fixed shape "
                    f"(the store has {', '.join(schema)})"
                )
        self._flag = next((name for name in ("terminated", "done") if name in schema), None)
        self._fields = [*self.observed, "action", "reward", *filter(None, [self._flag])]

    def episode(self, episode_id: int) -> Episode:
        """Of one that has lost steps in its middle, the part after the last gap."""
        episode = self._source.episodes.get(episode_id, fields=self._fields)
        start = episode.gaps[-1] if len(episode.gaps) else 0
        columns = {name: _vectors(episode[name][start:], 1) for name in self._fields}
        is_terminal = self._flag is not None and bool(episode[self._flag][-1])
        observations = self._observations(columns.__getitem__)
        return Episode(observations, columns["action"], columns["reward"], is_terminal)

    def transitions(self, count: int) -> TransitionMiniBatch:
        drawn = self._draw(count, back=0)
        ends, rewards = drawn["terminal"][:, 0] > 0, _EpisodeRewards(self._source)

        def now(name: str) -> Array:
            return np.ascontiguousarray(drawn[name][:, 0], np.float32)

        def after(name: str) -> Array:
            values = drawn[name][:, 1].astype(np.float32)
            values[ends] = 0
            return values

        def transition(row: int) -> Transition:
            def own(name: str, shift: int = 0) -> Array:
                values = drawn[name][row, shift]
                return np.zeros_like(values) if shift and ends[row] else values

            return Transition(
                observation=self._observations(own),
                action=own("action"),
                reward=own("reward"),
                next_observation=self._observations(lambda name: own(name, 1)),
                next_action=own("action", 1),
                terminal=float(ends[row]),
                interval=1,
                rewards_to_go=rewards.of(drawn["ids"][row], drawn["episodes"][row])[1],
            )

        return TransitionMiniBatch(
            observations=self._observations(now),
            actions=now("action"),
            rewards=now("reward"),
            next_observations=self._observations(after),
            next_actions=after("action"),
            terminals=drawn["terminal"],
            intervals=np.ones((count, 1), np.float32),
            transitions=Lazy(transition, count),
        )

    def trajectories(self, count: int, length: int) -> TrajectoryMiniBatch:
        """Each ends at a drawn transition, and is padded in front."""
        drawn, rewards = self._draw(count, back=length - 1), _EpisodeRewards(self._source)
        is_real = drawn["valid"][:, :-1]

        def window(values: Array) -> Array:
            values = values[:, :length].astype(np.float32)
            values[~is_real] = 0
            return values

        found = list(map(rewards.of, drawn["ids"], drawn["episodes"]))
        timesteps = np.array([number for number, _ in found])[:, None] + np.arange(2 - length, 2)
        later = np.array([to_go[1:].sum(axis=0) for _, to_go in found])[:, None]
        terminals = np.zeros((count, length, 1), np.float32)
        terminals[:, -1] = drawn["terminal"]
        return TrajectoryMiniBatch(
            observations=self._observations(lambda name: window(drawn[name])),
            actions=window(drawn["action"]),
            rewards=window(drawn["reward"]),
            returns_to_go=window(later + window(drawn["reward"])[:, ::-1].cumsum(axis=1)[:, ::-1]),
            terminals=terminals,
            timesteps=window(timesteps),
            masks=is_real.astype(np.float32),
            length=length,
        )

    def _observations(self, read: Callable[[str], Array]) -> Any:
        parts = list(map(read, self.observed))
        return parts[0] if len(parts) == 1 else parts

    def _draw(self, count: int, back: int) -> dict[str, Array]:
        """Transitions, each with `back` steps before it and one after."""
        offsets = dict.fromkeys([*self.observed, "action", "reward"], np.arange(-back, 2))
        parts, missing, fruitless = [], count, 0
        while missing:
            batch = self._source.sample(missing, offsets=offsets, fields=self._fields)
            ends = batch[self._flag].astype(bool) if self._flag else np.zeros(missing, bool)
            part = {"/".join(path): _vectors(values, 2) for path, values in leaves(batch)}
            part |= {
                "ids": batch.ids,
                "episodes": batch.episode_ids,
                "valid": batch.valid["action"],
            }
            part["terminal"] = ends.astype(np.float32)[:, None]
            kept = ends | part["valid"][:, -1]
            parts.append(part if kept.all() else {name: part[name][kept] for name in part})
            missing, fruitless = missing - int(kept.sum()), 0 if kept.any() else fruitless + 1
            if fruitless == _MOST_FRUITLESS_DRAWS:
                raise dr.NotEnoughData("no step is terminal or has a next one, as d3rlpy needs")
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class _EpisodeRewards:
    """Reads each episode's rewards once, and only if an algorithm needs returns to go."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._episodes: dict[int, dr.Episode] = {}

    def of(self, step_id: int, episode_id: int) -> tuple[int, Array]:
        """How many steps its episode has before this one, and the rewards from it on."""
        if episode_id not in self._episodes:
            self._episodes[episode_id] = self._source.episodes.get(episode_id, fields="reward")
        episode = self._episodes[episode_id]
        number = int(np.searchsorted(episode.ids, step_id))
        return number, _vectors(episode["reward"][number:], 1)


def _vectors(values: Array, leading: int) -> Array:
    """d3rlpy has no scalars."""
    return values[..., None] if values.ndim == leading else values
