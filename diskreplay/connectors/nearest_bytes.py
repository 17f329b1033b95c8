"""Exact distances between rows of bytes, such as images, in integer arithmetic.

Numba widens integer sums to 64 bits, which loses the CPU's paired 16-bit multiply-add. So the
inner step is written in LLVM's portable vector operations, which compile to it where it exists.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from diskreplay.batch import Array
from diskreplay.native.intrinsics import kernel

_LANES = 32
# Rows are multiplied in tiles of this many by this many, so each load serves several products.
_TILE = 4
# The sum of this many products of bytes fits in an int32.
_SPAN = 2**15

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_BYTES, _WIDE = ir.VectorType(ir.IntType(8), _LANES), ir.VectorType(_I32, _LANES)
_SUMS = ir.VectorType(_I32, _LANES // 2)


class BytePoints:
    """A uint8 matrix of points, made ready for uint8 queries."""

    def __init__(self, rows: Array) -> None:
        self._rows = np.ascontiguousarray(rows)
        self._squares = _squared_norms(self._rows)

    def distances(self, queries: Array) -> Array:
        """Each row's distance to its nearest point, in float64."""
        queries = np.ascontiguousarray(queries)
        if queries.dtype != np.uint8 or queries.shape[1:] != self._rows.shape[1:]:
            raise ValueError(f"{queries.dtype}{queries.shape} queries of {self._rows.shape} points")
        least = np.full(len(queries), np.iinfo(np.int64).max)
        _rank(queries, self._rows, self._squares, np.empty((_TILE, _TILE), np.int64), least)
        return np.sqrt(least + _squared_norms(queries))


def _squared_norms(rows: Array) -> Array:
    squares = np.zeros(len(rows), np.int64)
    _add_squares(rows, squares)
    return squares


def _indices(values: range) -> Any:
    return ir.Constant(ir.VectorType(_I32, len(values)), list(values))


def _paired_products(builder: Any, left: Any, right: Any) -> Any:
    products = builder.mul(left, right)
    even, odd = (
        builder.shuffle_vector(products, products, _indices(range(first, _LANES, 2)))
        for first in (0, 1)
    )
    return builder.add(even, odd)


def _total(builder: Any, sums: Any) -> Any:
    signature = ir.FunctionType(_I32, [_SUMS])
    name = f"llvm.vector.reduce.add.v{_SUMS.count}i32"
    reduce = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.zext(builder.call(reduce, [sums]), _I64)


def _type_dot_products(context: Any, lefts: Any, rights: Any, count: Any) -> Any:
    """Of each left with each right: tuples of the addresses of `count` vectors of bytes."""
    result = types.UniTuple(types.int64, len(lefts) * len(rights))

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def load(addresses: Any, index: Any) -> list[Any]:
            starts = [builder.inttoptr(address, _BYTES.as_pointer()) for address in addresses]
            loaded = [builder.load(builder.gep(start, [index]), align=1) for start in starts]
            return [builder.zext(vector, _WIDE) for vector in loaded]

        sides = [cgutils.unpack_tuple(builder, addresses) for addresses in args[:2]]
        sums = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(len(result))]
        with cgutils.for_range(builder, args[2]) as loop:
            left, right = (load(addresses, loop.index) for addresses in sides)
            products = [_paired_products(builder, a, b) for a in left for b in right]
            for slot, product in zip(sums, products, strict=True):
                builder.store(builder.add(builder.load(slot), product), slot)
        totals = [_total(builder, builder.load(slot)) for slot in sums]
        return context.make_tuple(builder, result, totals)

    return result(lefts, rights, types.int64), build


_dot_products: Any = intrinsic(_type_dot_products)


@kernel
def _address(rows: Array, row: int, column: int) -> Any:
    """The last row stands in for those past the end."""
    return np.int64(rows.ctypes.data) + min(row, len(rows) - 1) * rows.shape[1] + column


@kernel
def _tile_at(rows: Array, row: int, column: int) -> Any:
    return (
        _address(rows, row, column),
        _address(rows, row + 1, column),
        _address(rows, row + 2, column),
        _address(rows, row + 3, column),
    )


@kernel
def _add_squares(rows: Array, squares: Array) -> None:
    width = rows.shape[1]
    whole = width - width % _LANES
    for i in range(len(rows)):
        for start in range(0, whole, _SPAN):
            row = (_address(rows, i, start),)
            squares[i] += _dot_products(row, row, min(_SPAN, whole - start) // _LANES)[0]
        for k in range(whole, width):
            squares[i] += np.int64(rows[i, k]) * rows[i, k]


@kernel
def _rank(queries: Array, points: Array, squares: Array, dots: Array, least: Array) -> None:
    """Lower each query's `least` to its smallest `|p|^2 - 2 q.p`."""
    width = points.shape[1]
    whole = width - width % _LANES
    for i in range(0, len(queries), _TILE):
        for j in range(0, len(points), _TILE):
            dots[:] = 0
            for start in range(0, whole, _SPAN):
                count = min(_SPAN, whole - start) // _LANES
                some = _dot_products(_tile_at(queries, i, start), _tile_at(points, j, start), count)
                for entry in range(_TILE * _TILE):
                    dots[entry // _TILE, entry % _TILE] += some[entry]
            for a in range(min(_TILE, len(queries) - i)):
                for b in range(min(_TILE, len(points) - j)):
                    dot, query, point = dots[a, b], queries[i + a, whole:], points[j + b, whole:]
                    for k in range(width - whole):
                        dot += np.int64(query[k]) * point[k]
                    least[i + a] = min(least[i + a], squares[j + b] - 2 * dot)
