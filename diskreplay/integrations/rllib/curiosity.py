"""Curiosity as a piece of a learner's connector pipeline."""

from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2

from diskreplay.batch import Batch, map_leaves
from diskreplay.connectors import EuclideanCuriosity
from diskreplay.errors import UsageError
from diskreplay.integrations.rllib.checkpoints import SavesPart, extended
from diskreplay.integrations.rllib.episodes import single_agent, stacked

# Past this many, the episode that has waited longest for its next fragment counts as ended.
_MOST_UNFINISHED = 4096
_KEY = "diskreplay_curiosity"
_REPLAYED = (
    "replayed steps would count as new visits; give the curiosity to the replay buffer, as in "
    "on_disk(config, path, connectors=[EuclideanCuriosity()])"
)

Config = TypeVar("Config", bound=Any)


def with_curiosity(config: Config, curiosity: Any = None) -> Config:
    """Adds an intrinsic reward to an on-policy config, such as PPO's.

    Its learners run a `Curiosity` as their first connector, and save its memory in checkpoints.
    `curiosity` is a connector from `diskreplay.connectors`, by default `EuclideanCuriosity()`.

    Returns: a copy of the config.

    Raises: `UsageError` for DQN and SAC, which take `on_disk(..., connectors=...)` instead, and for
    a config with several agents or with aggregator actors.
    """
    if isinstance(config, DQNConfig):
        raise UsageError(_REPLAYED)
    if config.is_multi_agent or config.num_aggregator_actors_per_learner:
        option = "multi_agent" if config.is_multi_agent else "num_aggregator_actors_per_learner"
        raise UsageError(f"with_curiosity cannot be used with {option}")
    settings = {**config.learner_config_dict, _KEY: Curiosity(curiosity=curiosity).curiosity}
    learner = extended(config.learner_class, CuriousLearner)
    config = config.copy(copy_frozen=False)
    return config.learners(learner_class=learner, learner_config_dict=settings)


class Curiosity(ConnectorV2):
    """An RLlib learner connector that adds an intrinsic reward to on-policy episodes.

    Args:
        curiosity: a connector from `diskreplay.connectors`, by default `EuclideanCuriosity()`. A
            copy of it scores each fragment, and observes each episode once its last fragment has
            arrived.

    Raises: `UsageError` if `curiosity` is a class, or has no `observe` method.
    """

    def __init__(
        self,
        input_observation_space: Any = None,
        input_action_space: Any = None,
        *,
        curiosity: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_observation_space, input_action_space, **kwargs)
        self._initial = EuclideanCuriosity() if curiosity is None else curiosity
        if isinstance(curiosity, type) or not hasattr(self._initial, "observe"):
            raise UsageError(f"curiosity must be such as CountCuriosity(), not {curiosity!r}")
        self.reset_state()

    def __call__(self, *, batch: Any, episodes: Any, metrics: Any = None, **kwargs: Any) -> Any:
        fragments = [fragment for fragment in single_agent(episodes) if len(fragment)]
        if any("n_step" in fragment.extra_model_outputs for fragment in fragments):
            raise UsageError(_REPLAYED)
        bonuses = [self._reward(fragment) for fragment in fragments]
        if metrics is not None and bonuses:
            metrics.log_value("intrinsic_reward_mean", float(np.concatenate(bonuses).mean()))
        return batch

    def get_state(self, components: Any = None, **kwargs: Any) -> dict[str, Any]:
        """Copies the curiosity's memory, for a checkpoint."""
        return {"curiosity": self.curiosity.state_dict()}

    def set_state(self, state: Any) -> None:
        """Restores the memory from `get_state`, and forgets any unfinished episodes."""
        self.curiosity.load_state_dict(state["curiosity"])
        self._unfinished.clear()

    def reset_state(self) -> None:
        """Goes back to the curiosity as it was given, and forgets any unfinished episodes."""
        self.curiosity = deepcopy(self._initial)
        self._unfinished: dict[str, list[Any]] = {}

    def _reward(self, fragment: Any) -> Any:
        steps = slice(0, len(fragment))
        seen = map_leaves(np.array, stacked(fragment.get_observations(steps)))
        rewards = np.array(fragment.get_rewards(), np.float32)
        scored = self.curiosity(Batch({"obs": seen, "reward": rewards}))
        rewarded = scored["reward"] if fragment.is_numpy else list(scored["reward"])
        fragment.set_rewards(new_data=rewarded, at_indices=steps)
        self._unfinished[fragment.id_] = [*self._unfinished.pop(fragment.id_, []), seen]
        if fragment.is_done:
            self._observe(fragment.id_)
        elif len(self._unfinished) > _MOST_UNFINISHED:
            self._observe(next(iter(self._unfinished)))
        return scored["intrinsic_reward"]

    def _observe(self, episode_id: str) -> None:
        pieces = self._unfinished.pop(episode_id)
        self.curiosity.observe(Batch({"obs": map_leaves(lambda *p: np.concatenate(p), *pieces)}))


class CuriousLearner(SavesPart):
    """Goes before a learner among a class's bases. Checkpoints name this class.

    RLlib saves no learner connector by itself.
    """

    config: Any
    _learner_connector: Any
    _saved_as = _KEY

    def build(self) -> None:
        learner: Any = super()
        learner.build()
        if not hasattr(self, "_curiosity"):
            self._curiosity = Curiosity(curiosity=self.config.learner_config_dict[_KEY])
            self._learner_connector.prepend(self._curiosity)

    def _saved_part(self) -> Curiosity:
        return self._curiosity
