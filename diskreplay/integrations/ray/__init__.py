"""Collecting with Ray actors, serving a buffer to them, and reading stores with Ray Data."""

from diskreplay.errors import import_extra as _import_extra

_import_extra("ray", "ray")

from diskreplay.integrations.ray.dataset import read_stores  # noqa: E402
from diskreplay.integrations.ray.driver import collect  # noqa: E402
from diskreplay.integrations.ray.remote_buffer import RemoteBuffer, serve  # noqa: E402

__all__ = ["RemoteBuffer", "collect", "read_stores", "serve"]
