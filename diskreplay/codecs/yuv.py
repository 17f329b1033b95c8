"""RGB to and from YUV 4:2:0, with BT.601's coefficients and video's range.

FFmpeg's conversion rounds differently from one processor and version to the next. Ours is part of
the format, so that a stored picture reads the same everywhere. Every side is even.
"""

import numba
import numpy as np

from diskreplay.batch import Array
from diskreplay.native.intrinsics import kernel

_BLACK = 8192 - 19077 * 16  # Luma begins at 16, and results are rounded.
# An unsigned index cannot count from the end, and so costs no test.
_ONE, _TWO, _THREE = np.uint64(1), np.uint64(2), np.uint64(3)


@numba.njit(inline="always")  # Compiled apart, it would keep its caller from being vectorized.
def _byte(value: int) -> int:
    return np.uint8(min(max(np.int32(value) >> np.int32(14), np.int32(0)), np.int32(255)))  # type: ignore


@kernel
def from_rgb(rgb: Array, y: Array, u: Array, v: Array) -> None:
    """`rgb` has a line's pixels end to end. A square of four shares its mean colour."""
    for line in range(len(y)):
        pixels, luma = rgb[line], y[line]
        for x in range(len(luma)):
            r, g, b = pixels[3 * x], pixels[3 * x + 1], pixels[3 * x + 2]
            luma[x] = (4207 * r + 8260 * g + 1604 * b + 270336) >> 14
    for line in range(len(u)):
        top, bottom, blue, red = rgb[2 * line], rgb[2 * line + 1], u[line], v[line]
        for x in range(len(blue)):
            r = top[6 * x] + top[6 * x + 3] + bottom[6 * x] + bottom[6 * x + 3]
            g = top[6 * x + 1] + top[6 * x + 4] + bottom[6 * x + 1] + bottom[6 * x + 4]
            b = top[6 * x + 2] + top[6 * x + 5] + bottom[6 * x + 2] + bottom[6 * x + 5]
            blue[x] = (8421376 + 7196 * np.int64(b) - 2428 * np.int64(r) - 4768 * np.int64(g)) >> 16
            red[x] = (8421376 + 7196 * np.int64(r) - 6026 * np.int64(g) - 1170 * np.int64(b)) >> 16


@kernel
def to_rgb(y: Array, u: Array, v: Array, rgb: Array, tints: Array) -> None:
    """The planes may have longer lines than the picture. `tints` is room for three int32 lines.

    A square's colours are spread over those first, so that the main loop can be vectorized.
    """
    reds, greens, blues = tints[0], tints[1], tints[2]
    for line in range(len(rgb)):
        luma, blue, red, pixels = y[line], u[line >> 1], v[line >> 1], rgb[line]
        if line & 1 == 0:
            for pair in range(len(reds) >> 1):
                x = np.uint64(pair)
                cb, cr = np.int32(blue[x]) - 128, np.int32(red[x]) - 128
                left, right = _TWO * x, _TWO * x + _ONE
                reds[left] = reds[right] = 26149 * cr + _BLACK
                greens[left] = greens[right] = -6419 * cb - 13320 * cr + _BLACK
                blues[left] = blues[right] = 33050 * cb + _BLACK
        for column in range(len(reds)):
            x = np.uint64(column)
            light, at = np.int32(19077 * np.int32(luma[x])), _THREE * x
            pixels[at] = _byte(light + reds[x])
            pixels[at + _ONE] = _byte(light + greens[x])
            pixels[at + _TWO] = _byte(light + blues[x])
