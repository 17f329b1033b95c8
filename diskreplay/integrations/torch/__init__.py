"""Datasets for PyTorch's `DataLoader`, and a base class for policies."""

from diskreplay.errors import import_extra as _import_extra

_import_extra("torch", "torch")

from diskreplay.integrations.torch.dataset import ReplayDataset  # noqa: E402
from diskreplay.integrations.torch.iterable import IterableReplayDataset  # noqa: E402
from diskreplay.integrations.torch.policy import Policy  # noqa: E402

__all__ = ["IterableReplayDataset", "Policy", "ReplayDataset"]
