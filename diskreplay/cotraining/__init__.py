"""Training one policy on several robots, whose cameras, action sizes and rates differ."""

from diskreplay.cotraining.mixture import Mixture
from diskreplay.cotraining.part import Part

__all__ = ["Mixture", "Part"]
