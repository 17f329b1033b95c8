"""Running statistics of a field, for each element of a vector and each channel of a picture."""

import math
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.schema.field import Field, is_ragged, is_text

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}

# Quantiles are exact up to this many values, and then come from a histogram.
EXACT_VALUES = 2**21
_PIECE = 2**17  # Values widened to float64 at once, which stay in the CPU's cache.
_MOST_BINS, _LEAST_BINS, _ALL_BINS = 2**14, 2**10, 2**22
_LEAST_SIDE, _LARGEST_MATRIX = 8, 4096


class Statistics:
    """Takes a field's columns one after another, in bounded memory.

    Text counts by its length, and complex numbers by their magnitude.
    """

    def __init__(self, field: Field) -> None:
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
        self._spread = _Spread(size)

    def add(self, column: Array) -> "Statistics":
        values = self._elements(column)
        if values.dtype.kind == "u" and values.itemsize <= 2 and self._axis is not None:
            counts = np.stack([_count_values(channel) for channel in values.T], axis=1)
            seen = np.flatnonzero(counts.any(axis=1))
            self._take(seen[:, None].repeat(counts.shape[1], 1), counts[seen])
            return self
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
            found = {"min": self._ranked(0 * count), "max": self._ranked(count - 1)}
            found |= {"mean": mean + np.where(above, np.inf, 0), "std": std}
            for name, share in QUANTILES.items():
                rank, part = np.divmod(share * (count - 1), 1)
                low, high = self._ranked(rank), self._ranked(rank + (part > 0))
                found[name] = np.where(low == high, low, low * (1 - part) + high * part)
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
        self._spread.add(values, weights)
        with np.errstate(all="ignore"):
            mean = np.einsum("ij,ij->j", values, weights / np.maximum(count, 1))
            shift, share = mean - self._mean, count / np.maximum(self._count + count, 1)
            self._squares += np.where(weights, (values - mean) ** 2 * weights, 0).sum(axis=0)
            self._squares += np.where(self._count * count > 0, shift**2 * self._count * share, 0)
            self._mean += shift * share
        self._count += count

    def _ranked(self, ranks: Array) -> Array:
        """For each element, the value at a place in sorted order."""
        ranks, values = ranks.astype(np.int64) - self._below, np.full(len(ranks), np.nan)
        if self._least is not None:
            least, most = self._least.astype(np.float64), self._most.astype(np.float64)
            values = np.clip(self._spread.ranked(ranks), least, most)
            values = np.select([ranks == 0, ranks == self._count - 1], [least, most], values)
        is_empty = self._count + self._below + self._above == 0
        return np.select(
            [is_empty, ranks < 0, ranks >= self._count], [np.nan, -np.inf, np.inf], values
        )


class _Spread:
    """Each element's values, or once they are many, their histogram.

    A bin's width is a power of two and its edges are multiples of that, so bins merge exactly when
    the range grows. A bin is never wider than 1/250 of the range.
    """

    def __init__(self, size: int) -> None:
        self._held: list[tuple[Array, Array]] = []
        self._held_values = 0
        self._bins = min(max(_ALL_BINS // max(size, 1), _LEAST_BINS), _MOST_BINS)
        self._counts: Array | None = None
        self._low, self._high = np.full(size, np.inf), np.full(size, -np.inf)
        self._first, self._width = np.zeros(size), np.zeros(size)

    def add(self, values: Array, weights: Array) -> None:
        self._held.append((values, weights))
        self._held_values += values.size
        if self._held_values > EXACT_VALUES:
            self._fold()

    def ranked(self, ranks: Array) -> Array:
        if self._counts is None:
            values, weights = self._sorted()
            places = (weights.cumsum(axis=0) <= ranks).sum(axis=0).clip(0, len(values) - 1)
            return values[places, np.arange(len(ranks))]
        self._fold()
        ends = self._counts.cumsum(axis=1)
        bins = (ends <= ranks[:, None]).sum(axis=1).clip(0, self._bins - 1)
        return (self._first + bins + 0.5) * self._width

    def _sorted(self) -> tuple[Array, Array]:
        values, weights = map(np.concatenate, zip(*self._held, strict=True))
        if (values[1:] < values[:-1]).any():
            order = values.argsort(axis=0)
            values, weights = (np.take_along_axis(each, order, 0) for each in (values, weights))
        self._held = [(values, weights)]
        return values, weights

    def _fold(self) -> None:
        for values, weights in self._held:
            self._low = np.minimum(self._low, values.min(0, where=weights > 0, initial=np.inf))
            self._high = np.maximum(self._high, values.max(0, where=weights > 0, initial=-np.inf))
        self._widen()
        if self._held:
            values, weights = map(np.concatenate, zip(*self._held, strict=True))
            self._counts += self._tally(values, weights)
        self._held, self._held_values = [], 0

    def _widen(self) -> None:
        low, high = (np.where(self._low <= self._high, edge, 0) for edge in (self._low, self._high))
        least = np.maximum(np.maximum(-low, high) * 2.0**-52, 2.0**-1000)
        wanted = np.maximum(high / (self._bins - 2) - low / (self._bins - 2), least)
        width = np.maximum(2.0 ** np.ceil(np.log2(wanted)), self._width)
        first, old = np.floor(low / width), self._counts
        centres = (self._first + np.arange(self._bins)[:, None] + 0.5) * self._width
        if old is None or (width != self._width).any() or (first != self._first).any():
            self._first, self._width = first, width
            self._counts = self._tally(centres, np.zeros(centres.shape) if old is None else old.T)

    def _tally(self, values: Array, weights: Array) -> Array:
        size = len(self._width)
        with np.errstate(over="ignore"):
            bins = (np.floor(values / self._width) - self._first).clip(0, self._bins - 1)
        places = bins.astype(np.int64) + np.arange(size) * self._bins
        return np.bincount(places.ravel(), weights.ravel(), size * self._bins).reshape(size, -1)


def _channel_axis(field: Field) -> int | None:
    """None unless the field is a picture. A small matrix of floats, as of actions, is not one."""
    shape = field.shape
    if is_ragged(field) or len(shape) not in (2, 3):
        return None
    axis = 0 if len(shape) == 3 and shape[2] not in (1, 3, 4) else 2
    sides = shape[1:] if axis == 0 else shape[:2]
    is_flat = len(shape) == 2 or shape[axis] <= 4
    is_pixels = field.dtype.kind == "u" and field.dtype.itemsize <= 2 and min(sides) >= _LEAST_SIDE
    return (
        axis
        if is_flat and all(shape) and (is_pixels or math.prod(sides) > _LARGEST_MATRIX)
        else None
    )


def _count_values(channel: Array) -> Array:
    counts = np.zeros(256**channel.itemsize, np.int64)
    for start in range(0, len(channel), 8 * _PIECE):
        counts += np.bincount(channel[start : start + 8 * _PIECE], minlength=len(counts))
    return counts
