"""Recording Gymnasium environments into a store."""

from diskreplay.errors import import_extra as _import_extra

_import_extra("gymnasium", "gym")

from diskreplay.integrations.gymnasium.environments import make_env  # noqa: E402
from diskreplay.integrations.gymnasium.rollout import collect  # noqa: E402
from diskreplay.integrations.gymnasium.wrappers import Record, RecordVector  # noqa: E402

__all__ = ["Record", "RecordVector", "collect", "make_env"]
