"""Encoded images."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError, import_extra
from diskreplay.formats import limits
from diskreplay.formats.containers.text import text_column
from diskreplay.formats.names import way_without
from diskreplay.formats.rows import Rows, Values
from diskreplay.schema.casts import object_column

# Pillow hands some other formats to outside programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_SMALLEST_IMAGE = 64


def holds_images(rows: Values, starts: tuple[bytes, ...] = (_JPEG, _PNG)) -> bool:
    """Whether each row is the bytes of an image file, perhaps padded with zeros."""
    is_bytes = (rows.ndim, rows.dtype) in ((1, object), (2, np.uint8))
    first = np.asarray(rows[:1])[0] if is_bytes and len(rows) else None
    return isinstance(first, bytes | memoryview | np.ndarray) and is_image(first, starts)


def holds_jpegs(rows: Values) -> bool:
    return holds_images(rows, (_JPEG,))


def is_image(content: Any, starts: tuple[bytes, ...] = (_JPEG, _PNG)) -> bool:
    return len(content) > _SMALLEST_IMAGE and bytes(content[:8]).startswith(starts)


def text_or_images(strings: Array) -> Array:
    """A column of strings as text, unless they are the bytes of images."""
    if len(strings) and isinstance(strings[0], bytes) and is_image(strings[0]):
        return object_column(strings.tolist())
    return text_column(strings)


def reversed_channels(frames: Values) -> Values:
    if frames.shape[3:] != (3,):
        return frames
    return Rows(lambda a, b: np.asarray(frames[a:b])[..., ::-1], frames.shape, frames.dtype)


def images(
    name: str, encoded: Values, convert: Callable[[Array], Array] = lambda frame: frame
) -> Values:
    """Pictures that are decoded as they are read."""
    count = len(encoded)
    if not count:
        return np.zeros(0, np.uint8)
    first = convert(_decoded(name, 0, np.asarray(encoded[:1])[0]))

    def read(start: int, stop: int) -> Array:
        frames = np.empty((stop - start, *first.shape), first.dtype)
        for row, content in enumerate(np.asarray(encoded[start:stop])):
            frame = convert(_decoded(name, start + row, content))
            if (frame.shape, frame.dtype) != (first.shape, first.dtype):
                raise UsageError(
                    f"the images of {name!r} differ in size or type{way_without(name)}"
                )
            frames[row] = frame
        return frames

    def unpadded(start: int, stop: int) -> Array:
        return object_column([bytes(row).rstrip(b"\0") for row in np.asarray(encoded[start:stop])])

    jpegs = Rows(unpadded, (count,), object) if holds_jpegs(encoded) else None
    return Rows(read, (count, *first.shape), first.dtype, jpegs)


def encode_png(frame: Array) -> bytes:
    content = io.BytesIO()
    import_extra("PIL.Image", "formats").fromarray(frame).save(content, "PNG", compress_level=3)
    return content.getvalue()


def _decoded(name: str, row: int, content: Any) -> Array:
    pillow = import_extra("PIL.Image", "formats")
    try:
        image = pillow.open(io.BytesIO(bytes(content)), formats=_IMAGE_FORMATS)
        limits.check_array(name, image.size, len(image.getbands()))
        return np.asarray(image.convert("RGB") if image.mode == "P" else image)
    except (OSError, SyntaxError, pillow.DecompressionBombError):
        raise UsageError(f"image {row} of {name!r} cannot be decoded{way_without(name)}") from None
