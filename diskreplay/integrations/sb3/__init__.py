"""A store as the replay buffer of Stable-Baselines3's off-policy algorithms."""

from diskreplay.errors import import_extra as _import_extra

_import_extra("stable_baselines3", "sb3")

from diskreplay.integrations.sb3.replay_buffer import DiskReplayBuffer  # noqa: E402

__all__ = ["DiskReplayBuffer"]
