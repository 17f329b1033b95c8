"""What a rule reports."""

from typing import NamedTuple

import numpy as np

from diskreplay.batch import Array

MOST_STRETCHES = 20


class Problem(NamedTuple):
    """It covers `episode[step:stop]`, counting the steps that still exist. One that concerns the
    whole episode has no field, and covers every step."""

    episode: int
    kind: str
    field: str | None
    step: int
    stop: int
    detail: str


def stretches(is_bad: Array) -> list[tuple[int, int]]:
    """The start and stop of each run. If there are many, the last one stands for all the rest."""
    edges = np.flatnonzero(np.diff(is_bad, prepend=False, append=False))
    edges = np.concatenate([edges[:-1][: 2 * MOST_STRETCHES - 1], edges[-1:]])
    return [(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
