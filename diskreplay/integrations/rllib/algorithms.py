"""Giving an algorithm a replay buffer on disk, and a place for it in its checkpoints."""

import os
from typing import Any, TypeVar

from ray.rllib.algorithms.dqn import DQN

from diskreplay.base.urls import absolute_url
from diskreplay.errors import UsageError
from diskreplay.integrations import credentials
from diskreplay.integrations.rllib.checkpoints import SavesPart, extended
from diskreplay.integrations.rllib.replay_buffer import DiskEpisodeReplayBuffer

Config = TypeVar("Config", bound=Any)

_STOCK = ("EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer")


def on_disk(config: Config, path: str | os.PathLike[str], **options: Any) -> Config:
    """Makes a DQN or SAC config keep its replay buffer in the store at `path`.

    The algorithm then saves and restores the buffer with its checkpoints. `capacity`, `alpha` and
    `beta` come from the config, so call this after `training`. `options` are those of
    `DiskEpisodeReplayBuffer`.

    Returns: a copy of the config. It holds no credentials, which stay in this process.

    Raises: `UsageError` for another algorithm or type of buffer, for a multi-agent, offline or
    old-stack config, or for an unknown option.
    """
    algorithm = getattr(config, "algo_class", None)
    if not (isinstance(algorithm, type) and issubclass(algorithm, DQN)):
        name = getattr(algorithm, "__name__", type(config).__name__)
        raise UsageError(f"on_disk takes the config of DQN, SAC or a subclass, not of {name}")
    config = config.copy(copy_frozen=False)
    given = {**config.replay_buffer_config, "path": absolute_url(path), **options}
    # Tune writes the config to its logs before any algorithm is built.
    config.replay_buffer_config = credentials.withhold({"seed": config.seed, **given})
    _buffer_for(config)  # Refuse now what would fail at the build.
    config.algo_class = extended(algorithm, OnDisk)
    return config


class OnDisk(SavesPart):
    """Goes before an algorithm among a class's bases. Checkpoints name this class.

    The config keeps the stock buffer's `type`, since SAC accepts no other.
    """

    local_replay_buffer: DiskEpisodeReplayBuffer
    _saved_as = "diskreplay"

    def _saved_part(self) -> DiskEpisodeReplayBuffer:
        return self.local_replay_buffer

    def cleanup(self) -> None:
        algorithm: Any = super()
        try:
            algorithm.cleanup()
        finally:
            self.local_replay_buffer.close()

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> DiskEpisodeReplayBuffer:
        return _buffer_for(config)


def _buffer_for(config: Any) -> DiskEpisodeReplayBuffer:
    if not config.enable_env_runner_and_connector_v2:
        raise UsageError("on_disk needs enable_env_runner_and_connector_v2=True")
    if config.is_multi_agent or config.is_offline:
        option = "multi_agent" if config.is_multi_agent else "offline_data"
        raise UsageError(f"on_disk cannot be used with {option}: it records one agent, online")
    options = dict(config.replay_buffer_config)
    kind = options.pop("type", None)
    kind = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
    if kind not in (*_STOCK, DiskEpisodeReplayBuffer.__name__):
        raise UsageError(f"on_disk replaces a buffer of type {' or '.join(_STOCK)}, not {kind}")
    if kind == "PrioritizedEpisodeReplayBuffer":
        options.setdefault("alpha", 1.0)  # The stock default.
    if "path" not in options:
        raise UsageError("replay_buffer_config has lost its path; call on_disk after training()")
    return DiskEpisodeReplayBuffer(**options)
