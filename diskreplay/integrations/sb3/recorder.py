"""Adding the transitions of a vector environment, one stream each."""

import warnings
from typing import Any

import diskreplay as dr
from diskreplay.batch import Array
from diskreplay.integrations.sb3.layout import KEPT, Layout, Parts, Trail, nested

# `add` has a short path, which beats one `add_batch` up to about this many environments.
_FEW = 8
_STEPS_WATCHED = 500


class Recorder:
    def __init__(self, store: dr.Buffer, layout: Layout) -> None:
        self._store = store
        self._layout = layout
        self._trails: dict[int, Trail] = {}
        self._steps = self._kept_whole = 0

    def add(self, obs: Parts, next_obs: Parts, others: dict[str, Array]) -> None:
        count = len(others["reward"])
        if count > _FEW and not self._layout.stackings:
            steps = {"obs": nested(obs), "next_obs": nested(next_obs), **others}
            self._store.add_batch(steps, autoreset="disabled")
            return
        for env in range(count):
            step: dict[str, Any] = {name: values[env] for name, values in others.items()}
            before = {key: values[env] for key, values in obs.items()}
            after = {key: values[env] for key, values in next_obs.items()}
            if self._layout.stackings:
                self._add_stacked(env, before, after, step)
            else:
                step["obs"], step["next_obs"] = nested(before), nested(after)
                self._store.add(step, stream=env)

    def _add_stacked(self, env: int, obs: Parts, next_obs: Parts, step: dict[str, Any]) -> None:
        fields, trail, continues = self._layout.unstack(obs, next_obs, self._trails.pop(env, None))
        if not continues:
            # The store compares only the newest frames, which a reset may leave as they were.
            self._store.end_episode(env)
        self._store.add(step | fields, stream=env)
        if not (step["terminated"] or step["truncated"]):
            self._trails[env] = trail
        if self._steps < _STEPS_WATCHED:
            self._watch(fields[KEPT])

    def _watch(self, kept: Any) -> None:
        self._steps += 1
        self._kept_whole += any(map(len, kept.values() if isinstance(kept, dict) else [kept]))
        if self._steps == _STEPS_WATCHED and 2 * self._kept_whole > self._steps:
            warnings.warn(
                f"the observations began as stacks of {self._layout.depth} frames, but most are "
                "not. They are stored exactly, at more than twice the size; for a new store, give "
                "the true frame_stack (1 for none) in replay_buffer_kwargs",
                stacklevel=5,
            )
