"""Numbers on their way to the page. JSON has no NaN, and JavaScript no 64-bit integers."""

import math
from typing import Any

import numpy as np

from diskreplay.batch import Array

Report = dict[str, Any]

_USUAL_DIGITS, _MOST_DIGITS = 5, 15


def shown(value: Any, digits: int = _USUAL_DIGITS) -> str:
    """Whole numbers in full. Others get `digits`, or more if that leaves under two decimals."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int):
        return str(value).lower()
    if isinstance(value, float) and 1e3 <= abs(value) < 1e15:
        least = 3 if abs(value) >= 1e9 else 2  # A Unix time keeps its milliseconds.
        decimals = max(least, digits - len(str(int(abs(value)))))
        return f"{value:.{decimals}f}".rstrip("0").rstrip(".")
    return f"{value:.{digits}g}"


def telling_digits(values: Array) -> int:
    """How many digits show the usual change from one of these values to the next."""
    if values.dtype.kind != "f":
        return _USUAL_DIGITS
    finite = values[np.isfinite(values)].astype(np.float64)
    with np.errstate(all="ignore"):
        shares = np.abs(np.diff(finite) / finite[1:])
    shares = shares[np.isfinite(shares) & (shares > 0)]
    needed = 1 + math.ceil(-math.log10(np.median(shares))) if len(shares) else 0
    return min(max(needed, _USUAL_DIGITS), _MOST_DIGITS)


def plottable(values: Array) -> list[Any]:
    """None stands for what is not finite."""
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def bucket_starts(count: int, most: int) -> Array:
    """Where each of at most `most` nearly equal runs of `count` items starts."""
    buckets = min(count, most)
    return np.arange(buckets) * count // max(buckets, 1)
