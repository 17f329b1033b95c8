"""Exact distances to the nearest of some points, at the speed of a matrix product.

The product gives `|p|^2 - 2 q.p`, which ranks the points but cancels when they are close to the
query. So it only rules out the points that are too far even allowing for its worst rounding
error. The others, mostly one, are measured by their differences in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from diskreplay.batch import Array

_ROUNDING = float(np.finfo(np.float32).eps) / 2
_UNDERFLOW = float(np.finfo(np.float32).tiny)
# Queries go through in blocks of about this many values, which bounds the working memory.
_BLOCK = 2**21


class Points:
    """A matrix of finite points, made ready for queries."""

    def __init__(self, rows: Array) -> None:
        self._rows = _supported(rows)
        # Centring keeps the rounding errors in proportion to the spread of the points.
        self._centre = rows.mean(axis=0, dtype=np.float64)
        self._centred, self._squares = self._centre_rows(self._rows)

    def distances(self, queries: Array) -> Array:
        """Each row's distance to its nearest point, in float64."""
        squares = np.empty(len(queries))
        step = max(_BLOCK // max(*self._rows.shape), 1)
        for start in range(0, len(queries), step):
            block = _supported(queries[start : start + step])
            centred, own = self._centre_rows(block)
            with np.errstate(all="ignore"):  # Overflow only leaves more points to measure.
                products = centred @ self._centred.T
            _measure(block, self._rows, products, own, self._squares, squares[start : start + step])
        return np.sqrt(squares)

    def _centre_rows(self, rows: Array) -> tuple[Array, Array]:
        centred, squares = np.empty(rows.shape, np.float32), np.empty(len(rows))
        _centre(rows, self._centre, centred, squares)
        return centred, squares


def _supported(rows: Array) -> Array:
    """The kernels are compiled for few types."""
    dtype = rows.dtype if rows.dtype in (np.uint8, np.float32) else np.float64
    return np.require(rows, dtype, ["C", "A"])


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Sums may be reordered, which lets them use vector instructions. NaN keeps its meaning."""
    options: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable, so each process compiles for itself.
        return numba.njit(**options)(function)


@_kernel
def _centre(rows: Array, centre: Array, centred: Array, squares: Array) -> None:
    for i in range(len(rows)):
        total = 0.0
        for k in range(len(centre)):
            value = rows[i, k] - centre[k]
            centred[i, k] = value
            total += value * value
        squares[i] = total


@_kernel
def _measure(
    queries: Array, points: Array, products: Array, own: Array, squares: Array, out: Array
) -> None:
    width = points.shape[1]
    # The textbook bound on a float32 dot product's error, with room for rounding its inputs.
    relative, absolute = math.expm1((width + 8) * _ROUNDING), 4 * width * _UNDERFLOW
    least = np.empty(len(points))
    for i in range(len(queries)):
        ceiling = np.inf
        for j in range(len(points)):
            score = squares[j] - 2.0 * products[i, j]
            error = relative * (own[i] + squares[j]) + absolute
            if math.isfinite(score + error):
                least[j], ceiling = score - error, min(ceiling, score + error)
            else:
                least[j] = -np.inf
        out[i] = np.inf
        for j in range(len(points)):
            if least[j] <= ceiling:
                total = 0.0
                for k in range(width):
                    difference = np.float64(queries[i, k]) - np.float64(points[j, k])
                    total += difference * difference
                out[i] = min(out[i], total)
