"""Playing planned actions one at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array
from diskreplay.connectors import trees
from diskreplay.connectors.config import Configurable, register
from diskreplay.errors import UsageError


@register
class ActionQueue(Configurable):
    """Turns a policy that plans chunks of actions into one that gives an action at each call.

    It serves a batch of B environments. `policy(obs)` must return `[B, H, ...]` arrays or tensors,
    which may be nested, and the first `n_action_steps` actions of each plan are played. When any
    environment has used up its plan, the policy is called on the whole batch, and only those
    environments take the new plan.
    """

    def __init__(self, policy: Callable[[Any], Any], n_action_steps: int) -> None:
        if not callable(policy):
            raise UsageError(f"policy must be callable, not {policy!r}")
        self.policy = policy
        self.n_action_steps = checks.whole("n_action_steps", n_action_steps)
        self._plans: Any = None
        self._played: Array = np.zeros(0, np.int64)  # How much of its plan each has used.
        self._obs_size: int | None = None

    def __call__(self, obs: Any) -> Any:
        """Gives each environment's next action, and calls the policy if a plan has run out.

        Returns: `[B, ...]` actions, nested as the plans are.

        Raises: `UsageError` if a plan is too short, or the batch size changes without a `reset`.
        """
        spent = self._played >= self.n_action_steps
        if not spent.all() and _batch_size(obs) != self._obs_size:
            raise UsageError(
                f"the plans are for {self._obs_size} observations, not {_batch_size(obs)}; "
                "call reset() when the number of environments changes"
            )
        if self._plans is None or spent.any():
            self._plan(obs, spent)
        index = np.arange(len(self._played)), self._played
        actions = trees.map_leaves(lambda _, plan: plan[index], "plan", self._plans)
        self._played = self._played + 1
        return actions

    def reset(self, mask: Any = None) -> None:
        """Discards the plans of the environments where `mask` is true, or of all if it is None.

        Raises: `UsageError` if `mask` is not one boolean for each environment.
        """
        if mask is None:
            self._plans, self._played, self._obs_size = None, np.zeros(0, np.int64), None
            return
        mask = checks.numbers("mask", mask, "b", "booleans")
        if self._plans is not None:
            if mask.shape != self._played.shape:
                raise UsageError(f"mask must have shape {self._played.shape}, not {mask.shape}")
            self._played = np.where(mask, self.n_action_steps, self._played)

    def bind(self, reader: Any) -> None:
        """Refuses `Buffer.use`, since a queue acts on environments and not on batches.

        Raises: `UsageError`, always.
        """
        raise UsageError("an ActionQueue goes between a policy and its environments, not in use()")

    def state_dict(self) -> dict[str, Any]:
        """Copies the current plans, and how much of each has been played."""
        state = {"plans": self._plans, "played": self._played, "obs_size": self._obs_size}
        return trees.copied(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the plans from a `state_dict`.

        Raises: `UsageError` if they were made with another `n_action_steps`.
        """
        plans, played, obs_size = trees.copied(trees.unpack(state, "plans", "played", "obs_size"))
        expected = len(played), self.n_action_steps
        for plan in () if plans is None else trees.leaves("plan", plans).values():
            if tuple(plan.shape[:2]) != expected:
                raise UsageError(f"the state's plans are {list(plan.shape)}, not {list(expected)}")
        self._plans, self._played, self._obs_size = plans, played, obs_size

    def _plan(self, obs: Any, spent: Array) -> None:
        plans = trees.map_leaves(self._first_steps, "plan", self.policy(obs))
        new = trees.leaves("plan", plans)
        sizes = {len(plan) for plan in new.values()}
        if len(sizes) != 1:
            raise UsageError(f"a plan's parts must share one batch size, not {_shapes(new)}")
        if spent.all():
            self._plans, self._played = plans, np.zeros(sizes.pop(), np.int64)
        else:
            old = trees.leaves("plan", self._plans)
            if _shapes(old) != _shapes(new):
                raise UsageError(f"the policy planned {_shapes(new)} after {_shapes(old)}")
            going_on = np.flatnonzero(~spent)
            for path, plan in new.items():
                plan[going_on] = old[path][going_on]
            self._plans, self._played = plans, np.where(spent, 0, self._played)
        self._obs_size = _batch_size(obs)

    def _first_steps(self, path: str, plan: Any) -> Any:
        plan = plan if hasattr(plan, "detach") else checks.as_array(plan)
        if plan.ndim < 2 or plan.shape[1] < self.n_action_steps:
            raise UsageError(
                f"the policy's {path} has shape {list(plan.shape)}; it must be [B, H, ...] with "
                f"H of at least n_action_steps={self.n_action_steps}"
            )
        return trees.copied(plan[:, : self.n_action_steps])


def _batch_size(obs: Any) -> int | None:
    """The length of an observation's first array, if it has one."""
    arrays = (leaf for leaf in trees.leaves("obs", obs).values() if getattr(leaf, "ndim", 0))
    return next(map(len, arrays), None)


def _shapes(plans: dict[str, Any]) -> dict[str, list[int]]:
    return {path: list(plan.shape) for path, plan in plans.items()}
