"""The name under which RLlib's checkpoints from release 1.0 hold a normalizer."""

from diskreplay.connectors.normalizer import NormalizeObservations

__all__ = ["NormalizeObservations"]
