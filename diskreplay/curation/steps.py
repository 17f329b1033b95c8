"""Picking single steps to look at."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError
from diskreplay.store.scan import Scan, StepList


def chosen(known: Array, wanted: Sequence[range], noun: str) -> Array:
    """Those of the sorted ids that lie in the ranges, in the order asked. Each must hold one."""
    parts = [known[:0]]
    for span in wanted:
        first = np.searchsorted(known, span.start)
        parts.append(known[first : np.searchsorted(known, span.stop - 1, "right")])
        if not len(parts[-1]):
            name = span.start if span.stop - span.start == 1 else f"in {span.start}-{span.stop - 1}"
            held = f"{len(known):,}, from {known[0]} to {known[-1]}" if len(known) else "none"
            raise UsageError(f"there is no {noun} {name} (the store has {held})")
    ids = np.concatenate(parts)
    return ids[np.sort(np.unique(ids, return_index=True)[1])]


def by_id(source: Scan, wanted: Sequence[range]) -> StepList:
    steps = source.steps()
    return steps.take(np.searchsorted(steps.ids, chosen(steps.ids, wanted, "step")))


def of_episodes(source: Scan, wanted: Sequence[range]) -> StepList:
    return source.steps(chosen(source.episodes["id"], wanted, "episode"))


def newest(source: Scan, count: int) -> StepList:
    return source.steps().take(slice(-count, None))


def most_urgent(source: Scan, count: int) -> StepList:
    """The highest priorities first, and of equals the oldest."""
    steps = source.steps()
    if count < len(steps.ids):
        steps = steps.take(steps.priorities >= np.partition(steps.priorities, -count)[-count])
    return steps.take(np.argsort(-steps.priorities, kind="stable")[:count])


def read_steps(source: Scan, steps: StepList, names: list[str]) -> list[dict[str, Any]]:
    return [
        {
            "id": int(steps.ids[row]),
            "episode": int(steps.episodes[row]),
            "priority": float(steps.priorities[row]),
            "fields": {name: columns[name][at] for name in names},
        }
        for rows, columns in source.blocks(steps.ids, names)
        for at, row in enumerate(rows.tolist())
    ]
