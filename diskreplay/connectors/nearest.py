"""Exact distances to the nearest of some points, at the speed of a matrix product.

The product gives `|p|^2 - 2 q.p`, which ranks the points but cancels when they are close to the
query. So it only rules out the points that are too far even allowing for its worst rounding
error. The others, mostly one, are measured by their differences in float64.
"""

import numpy as np

from diskreplay.batch import Array
from diskreplay.kernels import distances

# Queries go through in blocks of about this many values, which bounds the working memory.
_BLOCK = 2**21


class Points:
    """A matrix of finite points, made ready for queries."""

    def __init__(self, rows: Array) -> None:
        self._rows = _supported(rows)
        # Centring keeps the rounding errors in proportion to the spread of the points.
        self._centre = rows.mean(axis=0, dtype=np.float64)
        self._centred, self._squares = distances.centred(self._rows, self._centre)

    def distances(self, queries: Array) -> Array:
        """Each row's distance to its nearest point, in float64."""
        squares = np.empty(len(queries))
        step = max(_BLOCK // max(*self._rows.shape), 1)
        for start in range(0, len(queries), step):
            block = _supported(queries[start : start + step])
            centred, own = distances.centred(block, self._centre)
            with np.errstate(all="ignore"):  # Overflow only leaves more points to measure.
                products = centred @ self._centred.T
            found = distances.to_nearest(block, self._rows, products, own, self._squares)
            squares[start : start + step] = found
        return np.sqrt(squares)


class BytePoints:
    """A uint8 matrix of points, made ready for uint8 queries. Its products are exact integers."""

    def __init__(self, rows: Array) -> None:
        self._rows = np.ascontiguousarray(rows)
        self._squares = distances.byte_squares(self._rows)

    def distances(self, queries: Array) -> Array:
        """Each row's distance to its nearest point, in float64."""
        queries = np.ascontiguousarray(queries)
        if queries.dtype != np.uint8 or queries.shape[1:] != self._rows.shape[1:]:
            raise ValueError(f"{queries.dtype}{queries.shape} queries of {self._rows.shape} points")
        return np.sqrt(distances.to_nearest_bytes(queries, self._rows, self._squares))


def _supported(rows: Array) -> Array:
    """The kernels are compiled for few types."""
    dtype = rows.dtype if rows.dtype in (np.uint8, np.float32) else np.float64
    return np.require(rows, dtype, ["C", "A"])
