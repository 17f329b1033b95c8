"""Normalising a vector by its statistics, in a way that can be undone."""

from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError


class Scale(NamedTuple):
    """`centre` becomes 0, and a step of `unit` a step of 1."""

    centre: Array
    unit: Array

    @classmethod
    def of(cls, name: str, report: Any, method: str, width: int) -> "Scale":
        """An element that moves in too few steps for its quantiles is scaled by its range."""
        keys = ("min", "max", *(("q01", "q99") if method == "quantile" else ("mean", "std")))
        try:
            least, most, a, b = table = np.array([report[key] for key in keys], np.float64)
        except (KeyError, TypeError, ValueError):
            table = np.zeros(0)
        if table.shape != (4, width) or not np.isfinite(table).all():
            raise UsageError(
                f"the statistics of field {name!r} need {width} numbers for each of "
                f"{', '.join(keys)}"
            )
        centre, unit = ((a + b) / 2, (b - a) / 2) if method == "quantile" else (a, b)
        unit = np.where(unit > 0, unit, (most - least) / 2)
        return cls(np.where(least == most, least, centre), np.where(least == most, 1, unit))

    def applied(self, values: Array) -> Array:
        return (values - self.centre) / self.unit

    def undone(self, values: Array) -> Array:
        return values * self.unit + self.centre
