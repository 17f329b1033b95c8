"""Training LeRobot's policies from a store. Only `plugin` needs LeRobot itself."""

from typing import TYPE_CHECKING, Any

from diskreplay.integrations.lerobot.links import link

if TYPE_CHECKING:
    from diskreplay.integrations.lerobot.dataset import LeRobotDataset

__all__ = ["LeRobotDataset", "link"]


def __getattr__(name: str) -> Any:
    """A link can be made without PyTorch."""
    if name != "LeRobotDataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from diskreplay.integrations.lerobot.dataset import LeRobotDataset

    return LeRobotDataset
