"""What `verify` and `repair` say."""

from dataclasses import dataclass, field

import numpy as np

from diskreplay.batch import Array
from diskreplay.legacy import Unpickled


@dataclass
class Fault(Unpickled):
    """A damaged or missing object.

    Attributes:
        object: its path within the store.
        episodes: the live episodes that it holds, as far as that can be known.
    """

    object: str
    problem: str
    episodes: list[int] = field(default_factory=list)


@dataclass
class Loss(Unpickled):
    """The steps that cannot be saved.

    Attributes:
        ids: their ids, as `[first, last]` ranges.
        episodes: how many of them each episode had. A step that only a lost commit knew of has
            no known episode.
    """

    steps: int = 0
    ids: list[list[int]] = field(default_factory=list)
    episodes: dict[int, int] = field(default_factory=dict)


def loss_of(ids: Array, episodes: Array) -> Loss:
    ids = np.sort(ids)
    runs = np.split(ids, np.flatnonzero(np.diff(ids) != 1) + 1) if len(ids) else []
    known, counts = np.unique(episodes[episodes >= 0], return_counts=True)
    ranges = [[int(run[0]), int(run[-1])] for run in runs]
    return Loss(len(ids), ranges, dict(zip(known.tolist(), counts.tolist(), strict=True)))


@dataclass
class Report(Unpickled):
    """A store's faults, and what a repair of them costs.

    Attributes:
        steps: the live steps that are intact.
        objects, bytes: how much was checked.
        checkpoints: the loss in each checkpoint that a repair changes.
        notes: what else is lost or uncertain, in words.
    """

    store: str
    commit: int = 0
    steps: int = 0
    objects: int = 0
    bytes: int = 0
    faults: list[Fault] = field(default_factory=list)
    lost: Loss = field(default_factory=Loss)
    checkpoints: dict[str, Loss] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.faults
