"""Collecting with Ray actors, and reading stores with Ray Data."""

from diskreplay.errors import import_extra as _import_extra

_import_extra("ray", "ray")

from diskreplay.integrations.ray.dataset import read_stores  # noqa: E402
from diskreplay.integrations.ray.driver import collect  # noqa: E402

__all__ = ["collect", "read_stores"]
