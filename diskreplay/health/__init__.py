"""Finding damage in a store, and saving what is intact."""

from diskreplay.health.repairing import repair
from diskreplay.health.reports import Fault, Loss, Report
from diskreplay.health.surveying import verify

__all__ = ["Fault", "Loss", "Report", "repair", "verify"]
