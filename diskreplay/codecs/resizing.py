"""Resizing pictures."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import import_extra


def resize(picture: Array, out: Array) -> None:
    """Both have their channels last, and a grey picture fills every channel.

    Pictures of bytes are smoothed. Others, such as depths, take the nearest pixel: a blend of a
    near thing and a far one would be neither.
    """
    if picture.shape[:2] == out.shape[:2]:
        out[:] = picture
    elif picture.dtype == np.uint8:
        image = import_extra("PIL.Image", "formats")
        source = image.fromarray(picture[:, :, 0] if picture.shape[2] == 1 else picture)
        resized = source.resize(out.shape[1::-1], image.Resampling.BILINEAR)
        out[:] = np.reshape(resized, (*out.shape[:2], -1))
    else:
        sides = zip(picture.shape[:2], out.shape[:2], strict=True)
        rows, columns = (((np.arange(n) + 0.5) * m // n).astype(int) for m, n in sides)
        out[:] = picture[rows[:, None], columns]
