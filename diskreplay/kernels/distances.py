"""Squared distances from the rows of one matrix to the nearest rows of another."""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels import vectors
from cython.cimports.diskreplay.kernels.native import Bytes, Floats, Ints, i64
from cython.cimports.diskreplay.kernels.vectors import SPAN, TILE, Float32s, Matrix
from cython.cimports.libc.float import FLT_EPSILON, FLT_MIN
from cython.cimports.libc.math import INFINITY, expm1, isfinite
from cython.cimports.libc.stdint import INT64_MAX
from cython.cimports.libc.string import memset

cnp.import_array()


def centred(rows: cnp.ndarray, centre: cnp.ndarray) -> tuple[cnp.ndarray, cnp.ndarray]:
    """The rows less `centre`, in float32, and their squared norms."""
    source, middle = _matrix(rows, n.size_of(centre)), n.floats(centre)
    result, squares = n.new_like(rows, cnp.NPY_FLOAT32), n.new_array(len(rows), cnp.NPY_FLOAT64)
    out, norms = cython.cast(Float32s, n.bytes_of(result)), n.floats(squares)
    with cython.nogil:
        for i in range(source.count):
            row, width = _row(source, i), source.width
            norms[i] = vectors.centre_row(row, source.item_bytes, middle, out + i * width, width)
    return result, squares


def to_nearest(
    queries: cnp.ndarray,
    points: cnp.ndarray,
    products: cnp.ndarray,
    query_squares: cnp.ndarray,
    point_squares: cnp.ndarray,
) -> cnp.ndarray:
    """The products and squares are those of the centred rows, and only rule points out."""
    known = _matrix(points, cnp.PyArray_DIM(points, 1))
    asked, dots = _matrix(queries, known.width), _matrix(products, known.count)
    result = n.new_array(asked.count, cnp.NPY_FLOAT64)
    room = n.new_array(known.count, cnp.NPY_FLOAT64)
    out, least = n.floats(result), n.floats(room)
    own, squares = n.floats(query_squares), n.floats(point_squares)
    with cython.nogil:
        for i in range(asked.count):
            ceiling = _bound(known, cython.cast(Float32s, _row(dots, i)), own[i], squares, least)
            out[i], query = INFINITY, _row(asked, i)
            for j in range(known.count):
                if least[j] <= ceiling:
                    total = vectors.squared_distance(
                        query, asked.item_bytes, _row(known, j), known.item_bytes, known.width
                    )
                    out[i] = min(out[i], total)
    return result


def byte_squares(rows: cnp.ndarray) -> cnp.ndarray:
    """The squared norms of uint8 rows."""
    source, result = _matrix(rows, cnp.PyArray_DIM(rows, 1)), n.new_array(len(rows), cnp.NPY_INT64)
    out = n.ints(result)
    with cython.nogil:
        for i in range(source.count):
            out[i] = _byte_square(_row(source, i), source.width)
    return result


def to_nearest_bytes(
    queries: cnp.ndarray, points: cnp.ndarray, squares: cnp.ndarray
) -> cnp.ndarray:
    """Exact, in int64. `squares` are the points' `byte_squares`."""
    known = _matrix(points, cnp.PyArray_DIM(points, 1))
    asked, result = _matrix(queries, known.width), n.new_array(len(queries), cnp.NPY_INT64)
    out, norms = n.ints(result), n.ints(squares)
    with cython.nogil:
        for tile in range((asked.count + TILE - 1) // TILE):
            _rank_tile(asked, tile * TILE, known, norms, out + tile * TILE)
    return result


@cython.cfunc
def _matrix(rows: cnp.ndarray, width: i64) -> Matrix:
    """Its items must be uint8, float32 or float64."""
    kind = cnp.PyArray_TYPE(rows)
    is_known = kind in (cnp.NPY_UINT8, cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)
    if not is_known or cnp.PyArray_NDIM(rows) != 2 or cnp.PyArray_DIM(rows, 1) != width:
        raise ValueError(f"expected rows of {width} bytes or floats")
    return Matrix(n.bytes_of(rows), len(rows), width, cnp.PyArray_ITEMSIZE(rows))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _row(rows: Matrix, at: i64) -> Bytes:
    """The last row stands in for those past the end."""
    return rows.data + min(at, rows.count - 1) * rows.width * rows.item_bytes


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _bound(points: Matrix, dots: Float32s, own: float, squares: Floats, least: Floats) -> float:
    """Fill in the least that each point's score can be. Returns the most that the best can be."""
    # The textbook bound on a float32 dot product's error, with room for rounding its inputs.
    relative: cython.double = expm1((points.width + 8.0) * FLT_EPSILON / 2)
    absolute: cython.double = 4.0 * points.width * FLT_MIN
    ceiling: cython.double = INFINITY
    for j in range(points.count):
        score: cython.double = squares[j] - 2.0 * dots[j]
        error: cython.double = relative * (own + squares[j]) + absolute
        least[j] = -INFINITY
        if isfinite(score + error):
            least[j], ceiling = score - error, min(ceiling, score + error)
    return ceiling


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _byte_square(row: Bytes, width: i64) -> i64:
    total: i64 = 0
    for span in range((width + SPAN - 1) // SPAN):
        total += vectors.byte_square(row + span * SPAN, min(width - span * SPAN, SPAN))
    return total


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _rank_tile(
    queries: Matrix, first: i64, points: Matrix, squares: Ints, out: Ints
) -> cython.void:
    """A few queries' least `|q|^2 + |p|^2 - 2 q.p`."""
    dots = cython.declare(vectors.TileDots)
    count: i64 = min(queries.count - first, TILE)
    for a in range(count):
        out[a] = INT64_MAX
    for tile in range((points.count + TILE - 1) // TILE):
        _multiply(queries, first, points, tile * TILE, dots)
        for a in range(count):
            for b in range(min(points.count - tile * TILE, TILE)):
                out[a] = min(out[a], squares[tile * TILE + b] - 2 * dots[a * TILE + b])
    for a in range(count):
        out[a] += _byte_square(_row(queries, first + a), queries.width)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _multiply(queries: Matrix, i: i64, points: Matrix, j: i64, dots: Ints) -> cython.void:
    """The dot products of a tile of queries from `i` on with a tile of points from `j` on."""
    lefts = cython.declare(vectors.TileRows)
    rights = cython.declare(vectors.TileRows)
    for a in range(TILE):
        lefts[a], rights[a] = _row(queries, i + a), _row(points, j + a)
    memset(dots, 0, 8 * TILE * TILE)
    for span in range((points.width + SPAN - 1) // SPAN):
        stop: i64 = min((span + 1) * SPAN, points.width)
        vectors.add_byte_products(lefts, rights, span * SPAN, stop, dots)
