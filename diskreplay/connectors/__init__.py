"""Connectors: what transforms batches, and what sits between an environment and a policy."""

from diskreplay.connectors.action_queue import ActionQueue
from diskreplay.connectors.config import from_config, register, to_config
from diskreplay.connectors.curiosity import CountCuriosity, EuclideanCuriosity
from diskreplay.connectors.hindsight import HindsightGoals
from diskreplay.connectors.normalizer import NormalizeObservations
from diskreplay.connectors.state_buffer import StateBuffer

__all__ = [
    "ActionQueue",
    "CountCuriosity",
    "EuclideanCuriosity",
    "HindsightGoals",
    "NormalizeObservations",
    "StateBuffer",
    "from_config",
    "register",
    "to_config",
]
