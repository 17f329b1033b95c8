"""What `verify` and `repair` say."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from diskreplay.batch import Array

Lost = tuple[Array, Array]  # The ids of some steps, and their episodes, or -1 where unknown.


@dataclass
class Fault:
    """Describes one damaged or missing file of a store.

    Attributes:
        object: the file's path within the store.
        problem: what is wrong with it, as in "is missing".
        episodes: the ids of the episodes that have steps in it, as far as they can be known.
    """

    object: str
    problem: str
    episodes: list[int] = field(default_factory=list)


@dataclass
class Loss:
    """Lists the steps that a repair cannot recover.

    Attributes:
        steps: how many there are.
        ids: their ids, as `[first, last]` ranges that include both ends.
        episodes: how many of them each episode had, by episode id. A step that only a lost commit
            recorded has no known episode.
    """

    steps: int = 0
    ids: list[list[int]] = field(default_factory=list)
    episodes: dict[int, int] = field(default_factory=dict)


def loss_of(parts: Iterable[Lost]) -> Loss:
    ids, episodes = np.hstack([np.zeros((2, 0), np.int64), *parts])
    ids = np.sort(ids)
    runs = np.split(ids, np.flatnonzero(np.diff(ids) != 1) + 1) if len(ids) else []
    known, counts = np.unique(episodes[episodes >= 0], return_counts=True)
    ranges = [[int(run[0]), int(run[-1])] for run in runs]
    return Loss(len(ids), ranges, dict(zip(known.tolist(), counts.tolist(), strict=True)))


@dataclass
class Report:
    """Describes a store's faults, and what a repair of them would lose.

    Attributes:
        store: the store's URL.
        commit: the number of the commit that was checked.
        steps: how many steps are intact.
        objects, bytes: how many files and bytes were checked.
        faults: the damaged or missing files.
        lost: the steps that cannot be recovered.
        checkpoints: the loss in each checkpoint that a repair changes, by name.
        notes: a sentence for anything else that is lost or uncertain.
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
        """Is true if no fault was found."""
        return not self.faults
