"""A base class for policies that plan several actions at a time."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diskreplay.connectors import ActionQueue
from diskreplay.errors import UsageError, import_extra

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")


class Policy(torch.nn.Module, ABC):
    """A base class for PyTorch policies that plan a chunk of actions at a time.

    A subclass defines `select_action` and `update`. Calling the policy gives the next actions.

    Args:
        n_action_steps: how many actions of each plan to play. With None there are no plans, and
            `select_action` returns `[B, ...]` actions at every step.
    """

    def __init__(self, n_action_steps: int | None) -> None:
        super().__init__()
        self._queue = None if n_action_steps is None else ActionQueue(self._plan, n_action_steps)

    @property
    def n_action_steps(self) -> int | None:
        """How many actions of each plan are played, or None if there are no plans."""
        return None if self._queue is None else self._queue.n_action_steps

    @abstractmethod
    def select_action(self, obs: Any) -> Any:
        """Plans actions for a batch of observations. A subclass must define it.

        Returns: `[B, H, ...]` actions, where H is at least `n_action_steps`.
        """

    @abstractmethod
    def update(self, buffer: Any, step: int) -> Any:
        """Takes one training step on samples from `buffer`. A subclass must define it."""

    def forward(self, obs: Any) -> Any:
        """Gives the next actions, and calls `select_action` only when a plan has run out.

        Returns: `[B, ...]` actions, with no gradient.
        """
        return self._plan(obs) if self._queue is None else self._queue(obs)

    def reset(self, mask: Any = None) -> None:
        """Discards the plans of the environments where `mask` is true, or of all if it is None."""
        if self._queue is not None:
            self._queue.reset(mask)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights atomically, so a crash leaves the old file or the new one."""
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            draft = Path(folder, "weights")
            with draft.open("wb") as file:
                torch.save(self.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Reads the weights from a file, without running code from it, and discards all plans.

        Raises: `UsageError` if the file is damaged or its weights do not fit, in which case no
        weight changes; `OSError` if it cannot be opened.
        """
        with open(path, "rb") as file:
            try:
                weights = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # Torch raises many kinds for a damaged file.
                raise UsageError(f"{path} is damaged, or holds more than weights") from error
        self._require_fit(path, weights)
        self.load_state_dict(weights)
        self.reset()

    def _plan(self, obs: Any) -> Any:
        with torch.no_grad():
            return self.select_action(obs)

    def _require_fit(self, path: Any, weights: Any) -> None:
        """`load_state_dict` copies the weights that fit before it refuses the rest."""
        if not isinstance(weights, Mapping):
            raise UsageError(f"{path} holds a {type(weights).__name__}, not weights by name")
        own = self.state_dict()
        misfits = own.keys() ^ weights.keys() or {
            name
            for name, weight in own.items()
            if torch.is_tensor(weight)
            and not torch.nn.parameter.is_lazy(weight)
            and weight.shape != getattr(weights[name], "shape", None)
        }
        if misfits:
            listed = ", ".join(sorted(map(str, misfits)))
            raise UsageError(f"the weights in {path} do not fit {type(self).__name__}: {listed}")
