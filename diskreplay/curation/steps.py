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
            raise _absent(noun, span, len(known), known)
    ids = np.concatenate(parts)
    return ids[_first_of_each(ids)]


def by_id(source: Scan, wanted: Sequence[range]) -> StepList:
    """As `chosen`, without listing the other steps."""
    parts = [source.steps_in(range(0))]
    for span in wanted:
        parts.append(source.steps_in(span))
        if not len(parts[-1].ids):
            edges = np.append(source.oldest_step().ids, source.newest_steps(1).ids)
            raise _absent("step", span, source.size, edges)
    steps = StepList._make(map(np.concatenate, zip(*parts, strict=True)))
    return steps.take(_first_of_each(steps.ids))


def episodes_by_id(source: Scan, wanted: Sequence[range]) -> Array:
    """As `chosen`, for the records of one or more ranges of episodes."""
    parts = [source.episodes_in(span) for span in wanted]
    for span, part in zip(wanted, parts, strict=True):
        if not len(part):
            raise _absent("episode", span, len(source.episodes), source.episodes["id"])
    records = np.concatenate(parts)
    return records[_first_of_each(records["id"])]


def most_urgent(source: Scan, count: int) -> StepList:
    """The highest priorities first, and of equals the oldest."""
    steps = source.steps()
    if count < len(steps.ids):
        steps = steps.take(steps.priorities >= np.partition(steps.priorities, -count)[-count])
    return steps.take(np.argsort(-steps.priorities, kind="stable")[:count])


def read_steps(source: Scan, steps: StepList, names: list[str]) -> list[dict[str, Any]]:
    """A row's `step` counts its episode's live steps from 0, as the viewer does."""
    ids_of = {each: source.steps(np.array([each])).ids for each in set(steps.episodes.tolist())}
    return [
        {
            "id": int(steps.ids[row]),
            "episode": int(steps.episodes[row]),
            "step": int(np.searchsorted(ids_of[steps.episodes[row]], steps.ids[row])),
            "priority": float(steps.priorities[row]),
            "fields": {name: columns[name][at] for name in names},
        }
        for rows, columns in source.blocks(steps.ids, names)
        for at, row in enumerate(rows.tolist())
    ]


def _first_of_each(ids: Array) -> Array:
    return np.sort(np.unique(ids, return_index=True)[1])


def _absent(noun: str, span: range, count: int, ids: Array) -> UsageError:
    name = span.start if span.stop - span.start == 1 else f"in {span.start}-{span.stop - 1}"
    held = f"{count:,}, from {ids[0]} to {ids[-1]}" if len(ids) else "none"
    return UsageError(f"there is no {noun} {name} (the store has {held})")
