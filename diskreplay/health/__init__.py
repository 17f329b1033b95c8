"""Finding damage in a store, and saving what is intact."""

from diskreplay.health.repair import repair
from diskreplay.health.reports import Fault, Loss, Report
from diskreplay.health.verify import verify

__all__ = ["Fault", "Loss", "Report", "repair", "verify"]
