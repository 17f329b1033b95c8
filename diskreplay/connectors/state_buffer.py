"""What a recurrent policy carries from one step to the next."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch
from diskreplay.connectors import trees
from diskreplay.connectors.config import config_of, register
from diskreplay.errors import UsageError

Name = int | str


class _Agent(NamedTuple):
    t: int
    action: Any
    state: Any


@register
class StateBuffer:
    """Carries each agent's step count, previous action and recurrent state between steps.

    It serves any number of environments and agents. Call it before the policy, and call `record`
    after it.

    Args:
        action_space: a Gymnasium space, which may be nested, or an example of an action.
        initial_state: the state at the start of an episode, as arrays or tensors, nested or not.
    """

    def __init__(self, action_space: Any, initial_state: Any = ()) -> None:
        self.action_space = action_space
        self.initial_state = trees.copied(initial_state)
        self._zeros = _zeros_of(action_space)
        self._envs: dict[Name, dict[Name, _Agent]] = {}

    def __call__(self, data: Mapping[str, Any], env_id: Name, agent_id: Name = 0) -> Any:
        """Adds what the agent carries to a step's data, and counts the step.

        Returns: a copy of `data` with the keys `t`, `env_id`, `prev_action` and `state` added.

        Raises: `UsageError` if `data` is not a mapping, or an id is neither an integer nor text.
        """
        if not isinstance(data, Mapping):
            raise UsageError(f"data must be a mapping, such as {{'obs': obs}}, not {data!r:.80}")
        env_id, agent_id = checks.label("env_id", env_id), checks.label("agent_id", agent_id)
        agent = self._agent(env_id, agent_id)
        result = Batch(data) if isinstance(data, Batch) else dict(data)
        action, state = trees.copied((agent.action, agent.state))
        result.update({"t": agent.t, "env_id": env_id, "prev_action": action, "state": state})
        self._envs.setdefault(env_id, {})[agent_id] = agent._replace(t=agent.t + 1)
        return result

    def record(self, action: Any, state: Any, env_id: Name, agent_id: Name = 0) -> None:
        """Keeps copies of the policy's action and state for the agent's next step.

        Raises: `UsageError` if the action does not have the space's nesting, shapes or dtypes.
        """
        env_id, agent_id = checks.label("env_id", env_id), checks.label("agent_id", agent_id)
        t = self._agent(env_id, agent_id).t
        agent = _Agent(t, _fitted(self._zeros, action), trees.copied(state))
        self._envs.setdefault(env_id, {})[agent_id] = agent

    def reset(self, env_id: Name) -> None:
        """Forgets all the agents of an environment. Call it when an episode ends."""
        self._envs.pop(checks.label("env_id", env_id), None)

    def bind(self, reader: Any) -> None:
        """Refuses `Buffer.use`, since this acts on environments and not on batches.

        Raises: `UsageError`, always.
        """
        raise UsageError("a StateBuffer goes between environments and a policy, not in use()")

    def to_config(self) -> dict[str, Any]:
        """Describes the settings as JSON for `from_config`.

        The action space is written as an action of zeros, so reading it does not need Gymnasium.
        """
        return config_of(self, {"action_space": self._zeros, "initial_state": self.initial_state})

    def state_dict(self) -> dict[str, Any]:
        """Copies every agent's step count, previous action and recurrent state."""
        agents = [
            (env_id, agent_id, *agent)
            for env_id, env in self._envs.items()
            for agent_id, agent in env.items()
        ]
        return {"agents": trees.copied(agents)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores every agent from a `state_dict`.

        Raises: `UsageError` if an action in it does not fit the action space.
        """
        envs: dict[Name, dict[Name, _Agent]] = {}
        for env_id, agent_id, t, action, hidden in trees.unpack(state, "agents")[0]:
            agent = _Agent(t, _fitted(self._zeros, action), trees.copied(hidden))
            envs.setdefault(env_id, {})[agent_id] = agent
        self._envs = envs

    def _agent(self, env_id: Name, agent_id: Name) -> _Agent:
        return self._envs.get(env_id, {}).get(agent_id, _Agent(0, self._zeros, self.initial_state))


def _zeros_of(space: Any) -> Any:
    if isinstance(space, Mapping):
        return {key: _zeros_of(part) for key, part in space.items()}
    if isinstance(space, tuple) or (isinstance(space, Sequence) and hasattr(space, "spaces")):
        return tuple(_zeros_of(part) for part in space)
    if not hasattr(space, "sample"):
        return np.zeros_like(checks.numbers("action_space", space, "biuf", "a space or an action"))
    if space.shape is None:
        raise UsageError(f"the action space {space} has no fixed shape, and so no zero action")
    return np.zeros(space.shape, space.dtype)


def _fitted(zeros: Any, action: Any, path: str = "action") -> Any:
    """A copy with the space's nesting and dtypes, so that every step has the same fields.

    The space decides where the nesting ends, as lists may be either parts or values.
    """
    if isinstance(zeros, np.ndarray):
        return _cast(path, action, zeros)
    if isinstance(zeros, dict):
        keys, fits = list(zeros), isinstance(action, Mapping) and set(action) == set(zeros)
    else:
        keys = list(range(len(zeros)))
        fits = not isinstance(action, Mapping) and _length(action) == len(zeros)
    if not fits:
        raise UsageError(f"{path} must have the parts {keys}, unlike {action!r:.80}")
    parts = {key: _fitted(zeros[key], action[key], f"{path}/{key}") for key in keys}
    return parts if isinstance(zeros, dict) else tuple(parts.values())


def _length(value: Any) -> int | None:
    has_length = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    return len(value) if has_length else None


def _cast(path: str, value: Any, zero: Array) -> Array:
    given = checks.numbers(path, value, "biuf", "numbers")
    if given.shape != zero.shape:
        raise UsageError(f"{path} must have shape {zero.shape}, not {given.shape}")
    with np.errstate(invalid="ignore"):
        cast = given.astype(zero.dtype)
    if zero.dtype.kind != "f" and not np.array_equal(cast, given):
        raise UsageError(f"{path} must be {zero.dtype}, which cannot hold {value!r:.80}")
    return cast
