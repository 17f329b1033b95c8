"""A replay buffer for d3rlpy's `fit` and `fit_online`."""

from diskreplay.errors import import_extra as _import_extra

_import_extra("d3rlpy", "d3rlpy")

from diskreplay.integrations.d3rlpy.replay_buffer import DiskReplayBuffer  # noqa: E402

__all__ = ["DiskReplayBuffer"]
