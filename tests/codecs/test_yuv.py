"""The conversion between RGB and YUV is part of the format, whatever the CPU's vectors."""

import numpy as np
import pytest

from diskreplay.kernels import yuv

WIDTHS = [2, 62, 64, 66, 84, 640]


def noise(*shape):
    values = np.random.default_rng(shape).integers(-60, 316, shape)
    return values.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("width", WIDTHS)
def test_planes_follow_the_formulas(width):
    rgb, y, (u, v) = noise(40, width, 3), noise(40, width), noise(2, 20, width // 2)
    yuv.from_rgb(rgb, y, u, v)
    squares = rgb.reshape(20, 2, -1, 2, 3).sum(axis=(1, 3), dtype=int)
    np.testing.assert_array_equal(y, rgb @ [4207, 8260, 1604] + 270336 >> 14)
    np.testing.assert_array_equal(u, squares @ [-2428, -4768, 7196] + 8421376 >> 16)
    np.testing.assert_array_equal(v, squares @ [7196, -6026, -1170] + 8421376 >> 16)


@pytest.mark.parametrize("height", [39, 40])
@pytest.mark.parametrize("width", WIDTHS)
def test_pixels_follow_the_formulas(height, width):
    y, u, v = noise(40, width + 6), noise(20, width // 2 + 3), noise(20, width // 2 + 5)
    yuv.to_rgb(y, u, v, rgb := noise(height, width, 3))
    full = [y, *(plane.repeat(2, 0).repeat(2, 1) for plane in (u, v))]
    planes = np.dstack([plane[:height, :width] for plane in full]) - [16, 128, 128]
    weights = [[19077, 19077, 19077], [0, -6419, 33050], [26149, -13320, 0]]
    np.testing.assert_array_equal(rgb, (planes @ weights + 8192 >> 14).clip(0, 255))


def test_a_plane_that_is_too_small_is_refused():
    with pytest.raises(ValueError, match="smaller"):
        yuv.to_rgb(noise(4, 4), noise(2, 2), noise(1, 2), noise(4, 4, 3))
