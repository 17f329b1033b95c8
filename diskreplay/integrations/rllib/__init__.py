"""RLlib's current API stack: a replay buffer on disk, and curiosity as a connector."""

from diskreplay.errors import import_extra as _import_extra

_import_extra("ray.rllib", "rllib")

from diskreplay.integrations.rllib.algorithms import on_disk  # noqa: E402
from diskreplay.integrations.rllib.curiosity import Curiosity, with_curiosity  # noqa: E402
from diskreplay.integrations.rllib.replay_buffer import DiskEpisodeReplayBuffer  # noqa: E402

__all__ = ["Curiosity", "DiskEpisodeReplayBuffer", "on_disk", "with_curiosity"]
