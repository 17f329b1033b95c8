"""A store as a TorchRL replay buffer."""

from diskreplay.errors import import_extra as _import_extra

_import_extra("torchrl", "torchrl")

from diskreplay.integrations.torchrl.replay_buffer import DiskReplayBuffer  # noqa: E402

__all__ = ["DiskReplayBuffer"]
