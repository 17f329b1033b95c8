"""RGB to and from YUV 4:2:0, with BT.601's coefficients and video's range.

FFmpeg's conversion rounds differently from one processor and version to the next. Ours is part of
the format, so that a stored picture reads the same everywhere. Every width is even.
"""

import cython
from cython.cimports import numpy as cnp
from cython.cimports.diskreplay.kernels import native as n
from cython.cimports.diskreplay.kernels import vectors
from cython.cimports.diskreplay.kernels.native import Bytes, i64

cnp.import_array()


def from_rgb(rgb: cnp.ndarray, y: cnp.ndarray, u: cnp.ndarray, v: cnp.ndarray) -> None:
    """The height is even too, and the planes have the picture's size."""
    height: i64 = len(rgb)
    width: i64 = cnp.PyArray_DIM(rgb, 1)
    pixels, luma = _lines(rgb, height, 3 * width), _lines(y, height, width)
    blue, red = _lines(u, height // 2, width // 2), _lines(v, height // 2, width // 2)
    with cython.nogil:
        for pair in range(height // 2):
            at, half = 2 * pair * width, pair * (width // 2)
            vectors.yuv_lines(pixels + 3 * at, luma + at, blue + half, red + half, width)


def to_rgb(y: cnp.ndarray, u: cnp.ndarray, v: cnp.ndarray, rgb: cnp.ndarray) -> None:
    """The planes may have more lines than the picture, and longer ones."""
    height: i64 = len(rgb)
    width: i64 = cnp.PyArray_DIM(rgb, 1)
    pixels, luma = _lines(rgb, height, 3 * width), _lines(y, height, width)
    blue, red = _lines(u, (height + 1) // 2, width // 2), _lines(v, (height + 1) // 2, width // 2)
    y_step, u_step, v_step = _line_bytes(y), _line_bytes(u), _line_bytes(v)
    with cython.nogil:
        for pair in range((height + 1) // 2):
            light, cb, cr = luma + 2 * pair * y_step, blue + pair * u_step, red + pair * v_step
            lines: i64 = min(height - 2 * pair, 2)
            vectors.rgb_lines(light, y_step, cb, cr, pixels + 6 * pair * width, lines, width)


@cython.cfunc
@cython.exceptval(check=False)
def _line_bytes(plane: cnp.ndarray) -> i64:
    return n.size_of(plane) // max(cnp.PyArray_DIM(plane, 0), 1)


@cython.cfunc
def _lines(plane: cnp.ndarray, count: i64, size: i64) -> Bytes:
    if len(plane) < count or _line_bytes(plane) < size:
        raise ValueError("a plane is smaller than its picture")
    return n.items_of(plane, 1)
