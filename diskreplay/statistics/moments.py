"""Running statistics of a field, for each element of a vector and each channel of a picture."""

import math
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.schema.field import Field, is_ragged, is_text
from diskreplay.statistics.quantiles import Ranks, Tally

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}

_PIECE = 2**17  # Values widened to float64 at once, which stay in the CPU's cache.
_LEAST_SIDE, _LARGEST_MATRIX = 8, 4096


class Statistics:
    """Takes a field's columns one after another, in bounded memory.

    Text counts by its length, and complex numbers by their magnitude. `steps` is how many will
    come, if that is known.
    """

    def __init__(self, field: Field, steps: int = 0) -> None:
        self._field, self._axis = field, _channel_axis(field)
        self.shape: tuple[int, ...] = field.shape[is_ragged(field) :]
        if self._axis is not None:
            self.shape = (field.shape[self._axis] if len(field.shape) == 3 else 1,)
        size = math.prod(self.shape)
        # Of the finite values. The others are counted as NaN, below and above.
        self._count, self._nans, self._below, self._above = np.zeros((4, size), np.int64)
        self._mean, self._squares = np.zeros((2, size))
        self._least: Any = None
        self._most: Any = None
        is_tallied = self._axis is not None and _has_few_values(field)
        self._ranks = Tally() if is_tallied else Ranks(size, 0 if is_ragged(field) else steps)

    def add(self, column: Array) -> "Statistics":
        values = self._elements(column)
        if isinstance(self._ranks, Tally):
            counts = self._ranks.add(values)
            seen = np.flatnonzero(counts.any(axis=1))
            self._take(seen[:, None].repeat(counts.shape[1], 1), counts[seen])
            return self
        self._ranks.add(values)
        step = max(_PIECE // max(values.shape[1], 1), 1)
        for start in range(0, len(values), step):
            piece = values[start : start + step]
            is_finite = np.isfinite(piece)
            if not is_finite.all():
                self._nans += np.isnan(piece).sum(axis=0)
                self._below += (piece == -np.inf).sum(axis=0)
                self._above += (piece == np.inf).sum(axis=0)
            self._take(piece, is_finite)
        return self

    def report(self) -> dict[str, Any]:
        """As NumPy's `nanmin` and the like give them. `count` is of the values that are not NaN."""
        count, below, above = self._count + self._below + self._above, self._below, self._above
        with np.errstate(all="ignore"):
            mean = np.where(count > 0, self._mean, np.nan) - below * np.where(below, np.inf, 0)
            std = np.where(below + above, np.nan, np.sqrt(self._squares / self._count))
            ranks, parts = np.divmod(np.outer([0, 1, *QUANTILES.values()], count - 1), 1)
            low, high = np.split(self._ranked(np.concatenate([ranks, ranks + (parts > 0)])), 2)
            least, most, *quantiles = np.where(low == high, low, low * (1 - parts) + high * parts)
            found = {"min": least, "max": most, "mean": mean + np.where(above, np.inf, 0)}
            found |= {"std": std} | dict(zip(QUANTILES, quantiles, strict=True))
        return {k: v.reshape(self.shape)[()] for k, v in ({"count": count} | found).items()}

    def overall(self) -> dict[str, Any]:
        """Plain numbers for all elements together, which leave out infinities too."""
        total, has_any = int(self._count.sum()), self._count > 0
        odd = {"nans": int(self._nans.sum()), "infinities": int((self._below + self._above).sum())}
        found: dict[str, Any] = dict.fromkeys(["min", "max", "mean", "std"])
        if total:
            with np.errstate(all="ignore"):
                mean = float(self._mean @ (self._count / total))
                squares = (
                    self._squares.sum() + self._count[has_any] @ (self._mean - mean)[has_any] ** 2
                )
            found = {
                "min": self._least[has_any].min().item(),
                "max": self._most[has_any].max().item(),
            }
            found |= {"mean": mean, "std": math.sqrt(squares / total)}
        return {"count": total + sum(odd.values()), **found, **odd}

    def _elements(self, column: Array) -> Array:
        """Real numbers, with a column for each element."""
        if is_text(self._field):
            column = np.array([len(text) for text in column], np.int64)
        elif is_ragged(self._field):
            column = np.concatenate([np.zeros((0, *self.shape), self._field.dtype), *column])
        rows = len(column)
        if self._axis is not None:
            column = np.moveaxis(column, 1, -1) if self._axis == 0 else column
            rows = column.size // self.shape[0]
        values = column.reshape(rows, math.prod(self.shape))
        kind = values.dtype.kind
        return np.abs(values) if kind == "c" else values.view(np.uint8) if kind == "b" else values

    def _take(self, values: Array, weights: Array) -> None:
        """Merge some rows, in which each value counts `weights` times, as Chan et al. do."""
        if not values.size:
            return
        limits: Any = np.finfo(values.dtype) if values.dtype.kind == "f" else np.iinfo(values.dtype)
        least = values.min(axis=0, where=weights > 0, initial=limits.max)
        most = values.max(axis=0, where=weights > 0, initial=limits.min)
        self._least = least if self._least is None else np.minimum(self._least, least)
        self._most = most if self._most is None else np.maximum(self._most, most)
        values, count = np.where(weights, values, 0).astype(np.float64), weights.sum(axis=0)
        with np.errstate(all="ignore"):
            mean = np.einsum("ij,ij->j", values, weights / np.maximum(count, 1))
            shift, share = mean - self._mean, count / np.maximum(self._count + count, 1)
            self._squares += np.where(weights, (values - mean) ** 2 * weights, 0).sum(axis=0)
            self._squares += np.where(self._count * count > 0, shift**2 * self._count * share, 0)
            self._mean += shift * share
        self._count += count

    def _ranked(self, ranks: Array) -> Array:
        """The values at some places in sorted order, with a column for each element."""
        among_all = ranks.astype(np.int64)
        ranks, values = among_all - self._below, np.full(ranks.shape, np.nan)
        if self._least is not None:
            least, most = self._least.astype(np.float64), self._most.astype(np.float64)
            values = np.clip(self._ranks.ranked(among_all.T).T, least, most)
            values = np.select([ranks == 0, ranks == self._count - 1], [least, most], values)
        is_empty = self._count + self._below + self._above == 0
        return np.select(
            [is_empty, ranks < 0, ranks >= self._count], [np.nan, -np.inf, np.inf], values
        )


def _channel_axis(field: Field) -> int | None:
    """None unless the field is a picture. A small matrix of floats, as of actions, is not one."""
    shape = field.shape
    if is_ragged(field) or len(shape) not in (2, 3):
        return None
    axis = 0 if len(shape) == 3 and shape[2] not in (1, 3, 4) else 2
    sides = shape[1:] if axis == 0 else shape[:2]
    is_flat = len(shape) == 2 or shape[axis] <= 4
    is_pixels = _has_few_values(field) and min(sides) >= _LEAST_SIDE
    return (
        axis
        if is_flat and all(shape) and (is_pixels or math.prod(sides) > _LARGEST_MATRIX)
        else None
    )


def _has_few_values(field: Field) -> bool:
    return field.dtype.kind == "u" and field.dtype.itemsize <= 2
