"""Numbers on their way to the page. JSON has no NaN, and JavaScript no 64-bit integers."""

from typing import Any

import numpy as np

from diskreplay.batch import Array

Report = dict[str, Any]


def shown(value: Any) -> str:
    """Whole numbers in full. Others get five digits, or more if that leaves under two decimals."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int):
        return str(value).lower()
    if isinstance(value, float) and 1e3 <= abs(value) < 1e15:
        decimals = 3 if abs(value) >= 1e9 else 2  # A Unix time keeps its milliseconds.
        return f"{value:.{decimals}f}".rstrip("0").rstrip(".")
    return f"{value:.5g}"


def plottable(values: Array) -> list[Any]:
    """None stands for what is not finite."""
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def bucket_starts(count: int, most: int) -> Array:
    """Where each of at most `most` nearly equal runs of `count` items starts."""
    buckets = min(count, most)
    return np.arange(buckets) * count // max(buckets, 1)
