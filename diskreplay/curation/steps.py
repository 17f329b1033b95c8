"""Picking single steps to look at."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay.curation.source import Listing, Source, chosen


def by_id(source: Source, wanted: Sequence[range]) -> Listing:
    steps = source.steps()
    return steps.take(np.searchsorted(steps.ids, chosen(steps.ids, wanted, "step")))


def of_episodes(source: Source, wanted: Sequence[range]) -> Listing:
    return source.steps(chosen(source.episodes["id"], wanted, "episode"))


def newest(source: Source, count: int) -> Listing:
    return source.steps().take(slice(-count, None))


def most_urgent(source: Source, count: int) -> Listing:
    """The highest priorities first, and of equals the oldest."""
    steps = source.steps()
    if count < len(steps.ids):
        steps = steps.take(steps.priorities >= np.partition(steps.priorities, -count)[-count])
    return steps.take(np.argsort(-steps.priorities, kind="stable")[:count])


def read_steps(source: Source, steps: Listing, names: list[str]) -> list[dict[str, Any]]:
    return [
        {
            "id": int(steps.ids[row]),
            "episode": int(steps.episodes[row]),
            "priority": float(steps.priorities[row]),
            "fields": {name: columns[name][at] for name in names},
        }
        for rows, columns in source.scan(steps.ids, names)
        for at, row in enumerate(rows.tolist())
    ]
