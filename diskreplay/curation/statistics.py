"""Ranges of fields and histograms of episodes, reading a block of steps at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.curation.episodes import has_returns, with_returns
from diskreplay.schema.field import Field, is_ragged, is_text
from diskreplay.store.scan import ENDINGS, Scan

_PIECE = 2**16  # Values widened to float64 at once, which stay in the CPU's cache.
_LONG_TAIL = 20  # From this ratio of the maximum to the median, even bins would show one bar.


class Summary:
    """Running figures over finite values, merged piece by piece as Chan et al. do."""

    def __init__(self) -> None:
        self._count = self._nans = self._infinities = 0
        self._least: Any = None
        self._most: Any = None
        self._mean = self._squares = 0.0

    def add(self, values: Array) -> "Summary":
        values = np.abs(values).ravel() if values.dtype.kind == "c" else values.ravel()
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            nans = int(np.isnan(values).sum())
            self._nans += nans
            self._infinities += len(values) - int(finite.sum()) - nans
            values = values[finite]
        if len(values):
            least, most = values.min().item() + 0, values.max().item() + 0  # Flags become 0 and 1.
            self._least = least if self._least is None else min(self._least, least)
            self._most = most if self._most is None else max(self._most, most)
        with np.errstate(all="ignore"):
            for start in range(0, len(values), _PIECE):
                self._merge(values[start : start + _PIECE].astype(np.float64))
        return self

    def report(self) -> dict[str, Any]:
        return {
            "count": self._count + self._nans + self._infinities,
            "min": self._least,
            "max": self._most,
            "mean": self._mean if self._count else None,
            "std": math.sqrt(self._squares / self._count) if self._count else None,
            "nans": self._nans,
            "infinities": self._infinities,
        }

    def _merge(self, values: Array) -> None:
        mean, total = float(values.mean()), self._count + len(values)
        values -= mean
        shift = mean - self._mean
        between = shift * shift * self._count * len(values) / total if self._count else 0.0
        self._squares += float(np.einsum("i,i", values, values)) + between
        self._mean += shift * (len(values) / total)
        self._count = total


def statistics(
    source: Scan, fields: Sequence[str] | None, bins: int, progress: Callable[[int, int], None]
) -> dict[str, Any]:
    """Text counts by its length, and complex numbers by their magnitude."""
    names, records = source.fields(fields), source.episodes
    returns = with_returns(source, records)[1] if has_returns(source) else None
    steps, summaries = source.steps(), {name: Summary() for name in names}
    for rows, columns in source.blocks(steps.ids, names):
        assert source.schema is not None
        for name, summary in summaries.items():
            summary.add(_numbers(source.schema.fields[name], columns[name]))
        if len(rows):
            progress(int(rows[-1]) + 1, len(steps.ids))
    endings = np.bincount(records["ended"], minlength=len(ENDINGS)).tolist()
    return {
        "steps": len(steps.ids),
        "episodes": len(records),
        "ended": dict(zip(ENDINGS, endings, strict=True)),
        "fields": {name: summary.report() for name, summary in summaries.items()},
        "returns": None if returns is None else _distribution(returns, bins),
        "lengths": _distribution(records["live"], bins),
        "priorities": _distribution(steps.priorities, bins),
    }


def _numbers(field: Field, column: Array) -> Array:
    if is_text(field):
        return np.array([len(text) for text in column], np.int64)
    if is_ragged(field):
        return np.concatenate([np.zeros(0, field.dtype), *(value.ravel() for value in column)])
    return column


def _distribution(values: Array, bins: int) -> dict[str, Any]:
    """A bin holds its lower edge, and the last also its upper one."""
    report = Summary().add(values).report()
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
