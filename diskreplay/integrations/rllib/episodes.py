"""Between RLlib's episodes and a store's steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from diskreplay.batch import Array, Batch, map_leaves
from diskreplay.errors import UsageError

STATE = Columns.STATE_OUT


def single_agent(episodes: Any) -> list[Any]:
    listed = list(episodes) if isinstance(episodes, list | tuple) else [episodes]
    for episode in listed:
        if not isinstance(episode, SingleAgentEpisode):
            raise UsageError(f"only a SingleAgentEpisode will do, not a {type(episode).__name__}")
    return listed


def stacked(values: Any) -> Any:
    """An episode keeps a list of steps until `to_numpy`, and arrays, time first, after."""
    if isinstance(values, list):
        return map_leaves(lambda *rows: np.stack(rows), *values)
    return values


def steps_of(fragment: Any) -> dict[str, Any]:
    """The steps of a fragment, without its lookback. `t` counts from the episode's start."""
    count, frames = len(fragment), stacked(fragment.get_observations())
    is_last = np.arange(count) == count - 1
    steps = {
        "obs": _at(frames, slice(-1)),
        "action": stacked(fragment.get_actions()),
        "reward": stacked(fragment.get_rewards()),
        "next_obs": _at(frames, slice(1, None)),
        "terminated": is_last & bool(fragment.is_terminated),
        "truncated": is_last & bool(fragment.is_truncated),
        "t": fragment.t_started + np.arange(count),
    }
    if STATE in fragment.extra_model_outputs:
        steps[STATE] = stacked(fragment.get_extra_model_outputs(STATE))
    return steps


def transitions(batch: Batch) -> list[Any]:
    """A one-step episode for each draw. `t` must hold those of its first and last steps."""
    times, weights = batch["t"].tolist(), batch.weights.tolist()
    return [
        SingleAgentEpisode(
            id_=str(batch.ids[row]),
            observations=[_at(batch["obs"], row), _at(batch["next_obs"], row)],
            actions=[_at(batch["action"], row)],
            rewards=[batch["reward"][row]],
            terminated=bool(batch["terminated"][row]),
            truncated=bool(batch["truncated"][row]),
            extra_model_outputs={"n_step": [last - first + 1], "weights": [weights[row]]},
            t_started=first,
            len_lookback_buffer=0,
        )
        for row, (first, last) in enumerate(times)
    ]


def sequence(batch: Batch, row: int, lookback: int) -> Any:
    """One draw with offsets from `-lookback` on, as an episode that stops at its real edges."""
    real: Array = np.flatnonzero(batch.valid["t"][row])
    last = real[-1]

    def listed(name: str) -> list[Any]:
        return [_at(batch[name], (row, at)) for at in real]

    outputs = {"n_step": [1] * len(real), "weights": [1.0] * len(real)}
    return SingleAgentEpisode(
        observations=[*listed("obs"), _at(batch["next_obs"], (row, last))],
        actions=listed("action"),
        rewards=listed("reward"),
        terminated=bool(batch["terminated"][row, last]),
        truncated=bool(batch["truncated"][row, last]),
        extra_model_outputs=outputs | ({STATE: listed(STATE)} if STATE in batch else {}),
        t_started=int(batch["t"][row, lookback]),
        len_lookback_buffer=int(lookback - real[0]),
    )


def _at(tree: Any, index: Any) -> Any:
    if isinstance(tree, Mapping | tuple):
        return map_leaves(lambda leaf: leaf[index], tree)
    return tree[index]
