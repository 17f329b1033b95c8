"""Which fields are taken for cameras, going by their shape and type alone."""

import numpy as np

from diskreplay.codecs.lossy import size_of
from diskreplay.codecs.settings import is_picture
from diskreplay.schema.field import Field

_LEAST_SIDE = 16  # Smaller arrays are poses, boards and grids.


def is_camera(field: Field) -> bool:
    """Of any dtype, so depth cameras count."""
    return is_picture(field.shape) and min(size_of(field.shape)[:2]) >= _LEAST_SIDE


def is_image(field: Field) -> bool:
    """Whether a field holds ordinary 8-bit pictures. If they are plainly RGB, any size will do."""
    is_rgb = is_picture(field.shape) and field.shape[2:] == (3,)
    return field.dtype == np.uint8 and (is_rgb or is_camera(field))
