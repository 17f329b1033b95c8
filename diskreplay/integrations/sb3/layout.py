"""Between Stable-Baselines3's transitions and a store's fields."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

import diskreplay as dr
from diskreplay.base.checks import refuse_masked
from diskreplay.batch import Array
from diskreplay.integrations.sb3.stacks import WHOLE, Stacking, Tip

# An observation is held as a dict of arrays. One that is a single array has the key None.
Key = str | None
Parts = dict[Key, Array]

BLANK, KEPT = "blank_frames", "whole_stacks"
_PLAIN_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class Trail(NamedTuple):
    """What an environment's next step must start from to continue its episode."""

    observation: dict[Key, bytes]
    tips: dict[Key, Tip]


class Layout:
    """How one pair of spaces is stored. `stackings` names the parts that are kept as frames."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        is_dict = isinstance(observation_space, spaces.Dict)
        self.spaces: dict[Key, Any] = (
            dict(observation_space.spaces) if is_dict else {None: observation_space}
        )
        named = {_name("obs", key): space for key, space in self.spaces.items()}
        for name, space in (named | {"action": action_space}).items():
            if not isinstance(space, _PLAIN_SPACES):
                raise dr.UsageError(f"the space of {name!r}, {space}, is not supported")
        self.stackings: dict[Key, Stacking] = {}
        self._sample_shapes: dict[Key, Any] = {k: get_obs_shape(s) for k, s in self.spaces.items()}
        self._action_space = action_space
        self._action_dim = get_action_dim(action_space)
        is_double = action_space.dtype == np.float64
        self._action_dtype = np.float32 if is_double else action_space.dtype
        self._is_scaled = _is_scaled(action_space)
        self._action_field = "scaled_action" if self._is_scaled else "action"

    @property
    def depth(self) -> int | None:
        return max((each.depth for each in self.stackings.values()), default=None)

    @property
    def sampled_fields(self) -> list[str]:
        notes = [BLANK] if self.stackings else []
        return ["obs", "next_obs", self._action_field, "reward", "terminated", "truncated", *notes]

    def schema(self) -> dict[str, dr.Field]:
        action = dr.Field(self._action_space.shape, self._action_dtype)
        fields = {"action": action, self._action_field: action, "reward": dr.Field((), "float32")}
        fields |= dict.fromkeys(["terminated", "truncated"], dr.Field((), bool))
        for key, space in self.spaces.items():
            stacking = self.stackings.get(key)
            stored = dr.Field(stacking.frame if stacking else space.shape, space.dtype)
            fields |= {_name("obs", key): stored, _name("next_obs", key): stored}
            if stacking:
                fields[_name(BLANK, key)] = dr.Field((2,), "int8")
                fields[_name(KEPT, key)] = dr.Field((None, *space.shape), space.dtype)
        return fields

    def detect(self, obs: Parts, next_obs: Parts, frame_stack: int | None) -> None:
        """Decide from a new store's first transition which parts are stacks."""
        found = {
            key: Stacking.detect(obs[key][0], next_obs[key][0], frame_stack)
            for key in (self.spaces if frame_stack != 1 else ())
        }
        self.stackings = {key: stacking for key, stacking in found.items() if stacking}
        if frame_stack not in (None, 1) and not self.stackings:
            raise dr.UsageError(
                f"frame_stack={frame_stack} does not fit the observations: in none of them are the "
                f"last {frame_stack - 1} frames the first of the next"
            )

    def adopt(self, stored: dict[str, dr.Field], url: str) -> None:
        """Take the stackings from a store's schema, or refuse a store that is for other spaces."""
        found = {
            key: Stacking.of_frames(space.shape, stored[_name("obs", key)].shape)
            for key, space in self.spaces.items()
            if {_name("obs", key), _name(KEPT, key)} <= stored.keys()
        }
        self.stackings = {key: stacking for key, stacking in found.items() if stacking}
        wanted = self.schema()
        extra = [name for name, field in stored.items() if not field.mutable]
        for name in [*wanted, *extra]:
            ours, theirs = _outline(wanted.get(name)), _outline(stored.get(name))
            if ours != theirs:
                raise dr.SchemaError(
                    f"the store at {url} does not fit this model's spaces: for field {name!r} "
                    f"it has {theirs}, and the model needs {ours}"
                )

    def parts(self, name: str, given: Any, count: int) -> Parts:
        """The observations of `count` environments, as their spaces' types."""
        given = given if isinstance(given, dict) else {None: given}
        if given.keys() != self.spaces.keys():
            names = [sorted(_name(name, key) for key in keys) for keys in (given, self.spaces)]
            raise dr.SchemaError(f"the step has {names[0]}; its space has {names[1]}")
        return {
            key: shaped(_name(name, key), given[key], (count, *space.shape), space.dtype)
            for key, space in self.spaces.items()
        }

    def actions(self, given: Any, count: int) -> dict[str, Array]:
        """The trainer scales actions to [-1, 1]. Other readers expect the environment's units."""
        space = self._action_space
        actions = shaped("action", given, (count, *space.shape), self._action_dtype)
        if not self._is_scaled:
            return {"action": actions}
        unscaled = space.low + 0.5 * (actions + 1) * (space.high - space.low)
        return {"action": unscaled.astype(actions.dtype, copy=False), "scaled_action": actions}

    def unstack(
        self, obs: Parts, next_obs: Parts, trail: Trail | None
    ) -> tuple[dict[str, Any], Trail, bool]:
        """One step's observation fields, the trail that it leaves, and whether it continues one."""
        before, after = self._as_bytes(obs), self._as_bytes(next_obs)
        tips = trail.tips if trail and trail.observation == before else None
        stored, stored_next, blank, kept = dict(obs), dict(next_obs), {}, {}
        left = Trail(after, {})
        for key, stacking in self.stackings.items():
            start = tips[key] if tips else stacking.follow(None, before[key])
            end = left.tips[key] = stacking.follow(start, after[key])
            stored[key], stored_next[key] = (stacking.split(x[key])[-1] for x in (obs, next_obs))
            blank[key] = np.array([start.blank, end.blank], np.int8)
            is_odd = WHOLE in (start.blank, end.blank)
            kept[key] = np.stack([obs[key], next_obs[key]]) if is_odd else obs[key][None][:0]
        fields = {"obs": stored, "next_obs": stored_next, BLANK: blank, KEPT: kept}
        return {name: nested(parts) for name, parts in fields.items()}, left, tips is not None

    def observations(self, store: dr.Buffer, batch: dr.Batch, ahead: Any) -> tuple[Any, Any]:
        """A batch's `obs` and `next_obs`, the latter from the steps `ahead` of those drawn."""
        obs, next_obs = {}, {}
        for key, shape in self._sample_shapes.items():
            both = batch[_name("obs", key)], batch[_name("next_obs", key)]
            if key in self.stackings:
                both = self._restack(store, batch, key, ahead)
            elif self.stackings:
                both = both[0][:, -1], both[1][:, -1]
            obs[key], next_obs[key] = (each.reshape(batch.size, *shape) for each in both)
        return nested(obs), nested(next_obs)

    def sampled_actions(self, batch: dr.Batch) -> Array:
        return batch[self._action_field].reshape(batch.size, self._action_dim)

    def _restack(
        self, store: dr.Buffer, batch: dr.Batch, key: Key, ahead: Any
    ) -> tuple[Array, Array]:
        blank, join = batch[_name(BLANK, key)], self.stackings[key].join
        ends = batch.ids if ahead is None else store.shift(batch.ids, ahead)
        last = blank if ahead is None else _read(store, _name(BLANK, key), ends)
        obs = join(batch[_name("obs", key)], blank[:, 0])
        next_obs = join(batch[_name("next_obs", key)], last[:, 1])
        if (odd := blank[:, 0] == WHOLE).any():
            obs[odd] = _read(store, _name(KEPT, key), batch.ids[odd])[:, 0]
        if (odd := last[:, 1] == WHOLE).any():
            next_obs[odd] = _read(store, _name(KEPT, key), ends[odd])[:, 1]
        return obs, next_obs

    def _as_bytes(self, parts: Parts) -> dict[Key, bytes]:
        return {
            key: (self.stackings[key].split(part) if key in self.stackings else part).tobytes()
            for key, part in parts.items()
        }


def nested(parts: dict[Key, Any]) -> Any:
    return parts.get(None, parts)


def shaped(name: str, given: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """Axes of length 1 come and go in Stable-Baselines3. No other difference is allowed."""
    refuse_masked(given)
    values = np.asarray(given, dtype)
    if values.shape == shape:
        return values
    flat = shape[0], values.size // shape[0]
    is_flat_action = name == "action" and values.shape == flat and values.size == np.prod(shape)
    if not is_flat_action and values.squeeze().shape != tuple(n for n in shape if n != 1):
        raise dr.SchemaError(f"field {name!r} has shape {values.shape}, not {shape}")
    return values.reshape(shape)


def _read(store: dr.Buffer, name: str, ids: Array) -> Array:
    return store.get(ids, fields=[name])[name]


def _name(field: str, key: Key) -> str:
    return field if key is None else f"{field}/{key}"


def _outline(field: dr.Field | None) -> str:
    return "nothing" if field is None else f"{field.dtype.name} of shape {field.shape}"


def _is_scaled(space: Any) -> bool:
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()):  # type: ignore[union-attr]
        return False
    return bool((space.low != -1).any() or (space.high != 1).any())
