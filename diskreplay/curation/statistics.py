"""Ranges of fields and histograms of episodes, reading a block of steps at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.curation.episodes import has_returns, with_returns
from diskreplay.curation.selection import Selection
from diskreplay.schema.field import Field
from diskreplay.statistics.moments import Statistics
from diskreplay.store.scan import ENDINGS, Scan

_LONG_TAIL = 20  # From this ratio of the maximum to the median, even bins would show one bar.


def statistics(
    source: Scan,
    selection: Selection,
    fields: Sequence[str] | None,
    bins: int,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    names, records = source.fields(fields), selection.records(source)
    returns = with_returns(source, records)[1] if has_returns(source) else None
    steps = source.steps(records["id"] if selection else None)
    found = {name: Statistics(source.known_fields[name], len(steps.ids)) for name in names}
    for rows, columns in source.blocks(np.sort(steps.ids), names):
        for name, each in found.items():
            each.add(columns[name])
        if len(rows):
            progress(int(rows[-1]) + 1, len(steps.ids))
    endings = np.bincount(records["ended"], minlength=len(ENDINGS)).tolist()
    return {
        "steps": len(steps.ids),
        "episodes": len(records),
        "ended": dict(zip(ENDINGS, endings, strict=True)),
        "fields": {name: each.overall() for name, each in found.items()},
        "elements": {name: each.report() for name, each in found.items()},
        "returns": None if returns is None else _distribution(returns, bins),
        "lengths": _distribution(records["live"], bins),
        "priorities": _distribution(steps.priorities, bins),
    }


def _distribution(values: Array, bins: int) -> dict[str, Any]:
    """A bin holds its lower edge, and the last also its upper one."""
    report = Statistics(Field((), values.dtype), len(values)).add(values).overall()
    values = values[np.isfinite(values)]
    if not len(values):
        return report | {"median": None, "edges": [], "counts": []}
    median = float(np.median(values))
    edges = _edges(values, report["min"], median, report["max"], bins)
    counts = np.histogram(values, edges)[0].tolist()
    return report | {"median": median, "edges": edges.tolist(), "counts": counts}


def _edges(values: Array, least: Any, median: float, most: Any, bins: int) -> Array:
    if least == most:
        return np.array([least, most])
    if least > 0 and most > _LONG_TAIL * median and values.dtype.kind == "f":
        return np.geomspace(least, most, bins + 1)
    if max(-least, most) < 2**53 and (values == np.round(values)).all():
        # Each bin must span as many whole numbers as the next, or the bars would mislead.
        width = -(-int(most - least + 1) // bins)
        return np.arange(int(least), int(most) + width + 1, width)
    shares = np.linspace(0, 1, bins + 1)
    return np.unique(np.clip(least * (1 - shares) + most * shares, least, most))
