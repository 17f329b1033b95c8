"""Wrappers that store each transition as it happens."""

import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np

from diskreplay.base import checks, forks
from diskreplay.batch import Array, map_leaves
from diskreplay.buffer import Buffer
from diskreplay.buffer import open as open_store
from diskreplay.errors import SchemaError, UsageError
from diskreplay.integrations.gymnasium import spaces
from diskreplay.integrations.gymnasium.spaces import conform, conform_batch
from diskreplay.schema.steps import checked_names

Store = Buffer | str | os.PathLike[str]

# The spaces and the spec take more memory than a short episode's whole index. So after this many
# episodes they go with only one in this many steps, which any sizeable part of a store still has.
DESCRIBED_EPISODES = 256
DESCRIBED_EVERY = 1000

_open: weakref.WeakSet["_Recording"] = weakref.WeakSet()


def open_for(store: Store, observation_space: Any, action_space: Any, **options: Any) -> Buffer:
    """The given buffer, or the store at a URL with the spaces' ragged fields declared."""
    declared = spaces.ragged_fields(observation_space, "obs")
    declared |= spaces.ragged_fields(action_space, "action")
    if not isinstance(store, Buffer):
        shapes = spaces.array_shapes(observation_space, "obs")
        shapes |= spaces.array_shapes(action_space, "action")
        return _fitting(open_store(store, schema=declared, **options), shapes)
    if missing := {name: field for name, field in declared.items() if name not in store.schema}:
        raise UsageError(f"these spaces vary in size; open the store with schema={missing}")
    return store


def _fitting(buffer: Buffer, shapes: dict[str, tuple[int, ...]]) -> Buffer:
    """Refuses another environment's store now, before a reset has cut any of its episodes."""
    fields = buffer.schema
    for name, shape in shapes.items() if len(buffer) else ():
        if name not in fields or fields[name].shape != shape:
            message = (
                f"{buffer.url} holds another kind of step: field {name!r} is "
                f"{fields.get(name, 'missing')} there, and has shape {shape} in this environment"
            )
            buffer.close()
            raise SchemaError(message)
    return buffer


class _Recording:
    """What both wrappers keep: the buffer, and the episodes that they have begun in it."""

    def __init__(
        self, store: Store, origin: Any, observation_space: Any, action_space: Any, metadata: Any
    ) -> None:
        if not isinstance(metadata, Mapping | None):
            raise UsageError(f"metadata must be a mapping, not {metadata!r}")
        about = {
            **origin,
            "observation_space": spaces.space_json(observation_space),
            "action_space": spaces.space_json(action_space),
        }
        self.about = {key: value for key, value in about.items() if value is not None}
        given = checks.json_value("metadata", dict(metadata or {}))
        self._brief = ({"env_id": origin["env_id"]} if origin else {}) | given
        self._metadata = self.about | given
        self._episodes = self.undescribed_steps = 0
        self._seeds: dict[int | str, int] = {}
        self.begun: set[int | str] = set()
        self.buffer = open_for(store, observation_space, action_space)
        self._owns_buffer = self.buffer is not store
        self._streams: list[int | str] = []

    def claim(self, given: Sequence[int | str] | None, count: int) -> list[int | str]:
        """The given streams, or the lowest numbers that no other wrapper of the buffer has."""
        with forks.barred:  # It serves as a lock too, and no child can inherit it.
            others = [each for each in _open if each.buffer is self.buffer]
            taken = {stream for each in others for stream in each._streams}  # noqa: SLF001
            free = (number for number in itertools.count() if number not in taken)
            self._streams = list(given or itertools.islice(free, count))
            _open.add(self)
        return self._streams

    def restart(self, stream: int | str, seed: Any) -> None:
        """Also cuts an episode that an earlier run left open, which the next step might match."""
        self.finish(stream)
        if seed is not None:
            self._seeds[stream] = int(seed)

    def finish(self, stream: int | str) -> None:
        seed, metadata = self._seeds.pop(stream, None), None
        if stream in self.begun:
            metadata = ({} if seed is None else {"seed": seed}) | self._next_metadata()
        self.buffer.end_episode(stream, metadata=metadata)
        self.begun.discard(stream)

    def close(self) -> None:
        try:
            with suppress(UsageError):  # The buffer was closed before the environment.
                for stream in sorted(self.begun, key=str):
                    self.finish(stream)
        finally:
            with forks.barred:
                _open.discard(self)
            if self._owns_buffer:
                self.buffer.close()

    def _next_metadata(self) -> dict[str, Any]:
        self._episodes += 1
        if self._episodes > DESCRIBED_EPISODES and self.undescribed_steps < DESCRIBED_EVERY:
            return self._brief
        self.undescribed_steps = 0
        return self._metadata


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium wrapper that adds each transition to a store.

    A step has the fields `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`.
    Calling `reset` or `close` in the middle of an episode ends it as "cut". The episodes' metadata
    has the environment's id and spaces, and the seed if `reset` was given one.

    Args:
        store: an open buffer, or a path or URL, which is opened here and closed by `close`.
        stream: a name that tells this environment apart from others that share the buffer. The
            default, 0, stands for the lowest number that no other open wrapper of it has.
        metadata: more JSON to keep with each episode.

    Raises: `UsageError` for a vector environment, or a space that cannot be stored; `SchemaError`
    if the store at a path holds steps of other shapes; `LockedError` if it has another writer.
    """

    def __init__(
        self,
        env: Any,
        store: Store,
        *,
        stream: int | str = 0,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise UsageError("this is a vector environment; wrap it in RecordVector")
        super().__init__(env)
        stream = checks.label("a stream", stream)
        self._spaces = env.observation_space, env.action_space
        self._recording = _Recording(store, _origin(env), *self._spaces, metadata)
        (self._stream,) = self._recording.claim(None if stream == 0 else [stream], 1)
        self._obs: Any = None

    @property
    def buffer(self) -> Buffer:
        """The buffer that the steps are added to."""
        return self._recording.buffer

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The wrapped environment's spec, so that `gymnasium.make(spec)` does not record."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Resets the environment, and cuts the episode if one is running.

        Returns: the environment's observation and info.
        """
        self._obs = None
        self._recording.restart(self._stream, seed)
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = conform(self._spaces[0], obs)
        return obs, info

    def step(self, action: Any) -> Any:
        """Steps the environment, and stores the transition.

        Returns: what the environment returns.

        Raises: `UsageError` if no episode is running; `SchemaError` if the step does not fit the
        store.
        """
        if self._obs is None:
            raise UsageError("no episode is under way; call reset before step")
        chosen = conform(self._spaces[1], action)  # The environment may change it in place.
        obs, reward, terminated, truncated, _ = result = self.env.step(action)
        before, after = self._obs, conform(self._spaces[0], obs)
        self._obs = None if terminated or truncated else after
        step = {"obs": before, "action": chosen, "reward": reward, "next_obs": after}
        step["terminated"], step["truncated"] = bool(terminated), bool(truncated)
        self.buffer.add(step, stream=self._stream)
        self._recording.begun.add(self._stream)
        self._recording.undescribed_steps += 1
        if self._obs is None:
            self._recording.finish(self._stream)
        return result

    def close(self) -> None:
        """Cuts any running episode, and closes the environment and a store opened here."""
        try:
            self._recording.close()
        finally:
            self.env.close()


class RecordVector(gymnasium.vector.VectorWrapper):
    """A Gymnasium wrapper that adds each transition of a vector environment to a store.

    It works as `Record` does, in any autoreset mode. Each environment is a stream.

    Args:
        streams: a name for each environment. By default they are the lowest numbers that no
            other open wrapper of the buffer has.

    Raises: the errors of `Record`, and `UsageError` if `env` is not a vector environment.
    """

    def __init__(
        self,
        env: Any,
        store: Store,
        *,
        streams: Sequence[int | str] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(env, gymnasium.vector.VectorEnv):
            raise UsageError("this is not a vector environment; wrap it in Record")
        super().__init__(env)
        given = None if streams is None else checked_names(streams, env.num_envs)
        self._is_same_step = _autoreset_mode(env) == "SameStep"
        self._spaces = env.single_observation_space, env.single_action_space
        self._recording = _Recording(store, _vector_origin(env), *self._spaces, metadata)
        self._names = self._recording.claim(given, env.num_envs)
        self._streams = None if self._names == list(range(env.num_envs)) else self._names
        self._obs: Any = None
        self._resetting = np.zeros(env.num_envs, bool)  # Whose next row is not a transition.

    @property
    def buffer(self) -> Buffer:
        """The buffer that the steps are added to."""
        return self._recording.buffer

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        """Resets all environments, or those in `options["reset_mask"]`, and cuts their episodes.

        Returns: the environment's observations and info.
        """
        mask = deepcopy(options.get("reset_mask")) if options else None  # `reset` removes it.
        obs, info = self.env.reset(seed=seed, options=options)
        before, self._obs = self._obs, conform_batch(self._spaces[0], obs, self.num_envs)
        restarted = np.ones(self.num_envs, bool)
        if mask is not None and before is not None:
            # Some vector environments ignore the mask, and reset all.
            restarted = np.asarray(mask, bool) | _changed_rows(before, self._obs, self.num_envs)
        for row in np.flatnonzero(restarted).tolist():
            self._recording.restart(self._names[row], _seed_of(seed, row))
        self._resetting &= ~restarted
        return obs, info

    def step(self, actions: Any) -> Any:
        """Steps the environments, and stores the transitions. An autoreset step is not stored.

        Returns: what the environment returns.

        Raises: `UsageError` before the first `reset`, or if a same-step autoreset gives no usable
        `final_obs`; `SchemaError` if the steps do not fit the store.
        """
        if self._obs is None:
            raise UsageError("no episode is under way; call reset before step")
        chosen = conform_batch(self._spaces[1], actions, self.num_envs)
        obs, rewards, terminated, truncated, info = result = self.env.step(actions)
        before, self._obs = self._obs, conform_batch(self._spaces[0], obs, self.num_envs)
        steps = {"obs": before, "action": chosen, "reward": rewards, "next_obs": self._obs}
        steps["terminated"] = checks.as_array(terminated).astype(bool)
        steps["truncated"] = checks.as_array(truncated).astype(bool)
        real = ~self._resetting
        ended = (steps["terminated"] | steps["truncated"]) & real
        finals = None
        if not self._is_same_step:
            self._resetting = ended
        elif ended.any():
            finals = [self._final_obs(info, row) if end else None for row, end in enumerate(ended)]
        self.buffer.add_batch(
            steps, streams=self._streams, mask=real, autoreset="disabled", final_obs=finals
        )
        self._recording.begun.update(self._names[row] for row in np.flatnonzero(real).tolist())
        self._recording.undescribed_steps += int(real.sum())
        for row in np.flatnonzero(ended).tolist():
            self._recording.finish(self._names[row])
        return result

    def close(self, **kwargs: Any) -> None:
        """Cuts the running episodes, and closes the environments and a store opened here."""
        try:
            if hasattr(self, "_recording"):  # Gymnasium also closes a wrapper that was refused.
                self._recording.close()
        finally:
            if hasattr(self, "_obs"):
                self.env.close(**kwargs)

    def _final_obs(self, info: Any, row: int) -> Any:
        """`info` is a dict of arrays, or a list of dicts under `DictInfoToList`."""
        if isinstance(info, Mapping):
            final = info.get("final_obs")
            final = None if final is None else map_leaves(lambda rows: rows[row], final)
        else:
            final = info[row].get("final_obs")
        if final is None:
            raise UsageError(f"environment {row} reset in the same step, but info has no final_obs")
        return conform(self._spaces[0], final)


def _origin(env: Any) -> dict[str, str]:
    """The id, and the JSON from which Gymnasium or Minari makes the same environment again."""
    if (spec := env.spec) is None:
        return {}
    with suppress(TypeError, ValueError):  # Its settings may hold functions or arrays.
        if len(text := spec.to_json()) <= spaces.MAX_JSON_CHARACTERS:
            return {"env_id": spec.id, "env_spec": text}
    return {"env_id": spec.id}


def _vector_origin(env: Any) -> dict[str, str]:
    """No `env_spec`: a single environment's would leave out the vector wrappers."""
    spec = env.spec or getattr(getattr(env.unwrapped, "envs", [None])[0], "spec", None)
    return {"env_id": spec.id} if spec else {}


def _autoreset_mode(env: Any) -> str:
    """Gymnasium 1.0 has one mode. Later releases share `metadata` between environments."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return str(getattr(mode, "value", mode or "NextStep"))


def _changed_rows(before: Any, after: Any, count: int) -> Array:
    changed = np.zeros(count, bool)

    def compare(old: Any, new: Any) -> None:
        for row in range(count):
            changed[row] |= np.asarray(old[row]).tobytes() != np.asarray(new[row]).tobytes()

    map_leaves(compare, before, after)
    return changed


def _seed_of(seed: Any, row: int) -> Any:
    if seed is None:
        return None
    return seed[row] if hasattr(seed, "__len__") else seed + row
