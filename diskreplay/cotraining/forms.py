"""The one shape and type that a field has in a mixture, whichever robot it comes from."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.lossy import channels_last, size_of
from diskreplay.codecs.resizing import resize
from diskreplay.errors import SchemaError
from diskreplay.schema.cameras import is_camera, is_image
from diskreplay.schema.field import Field, is_ragged, is_text


class Form(NamedTuple):
    """`kind` is "vector", "number", "text", "camera", or "depth image"."""

    kind: str
    shape: tuple[int, ...]
    dtype: Any

    def blank(self, *lead: int) -> Array:
        return np.full((*lead, *self.shape), "" if self.kind == "text" else 0, self.dtype)

    def fitted(self, values: Array, own: Field) -> Array:
        """Values with any leading dimensions. A vector has been flattened already."""
        if self.kind in ("text", "number"):
            return values.astype(self.dtype)
        lead = values.shape[: values.ndim - (1 if self.kind == "vector" else len(own.shape))]
        if own.shape == self.shape and values.dtype == self.dtype:
            return values
        result = self.blank(*lead)
        if self.kind == "vector":
            result[..., : values.shape[-1]] = values
        else:
            for at in np.ndindex(lead):
                _letterbox(channels_last(values[at]), result[at])
        return result

    def presence(self, own: Field | None, *lead: int) -> Array:
        if self.kind != "vector":
            return np.full(lead, own is not None)
        is_real = np.arange(self.shape[0]) < (0 if own is None else width_of(own))
        return np.broadcast_to(is_real, (*lead, *self.shape)).copy()


def width_of(field: Field) -> int:
    return prod(field.shape)


def kind_of(field: Field) -> str:
    if is_text(field):
        return "text"
    if is_ragged(field) or field.dtype.kind == "c":
        return "ragged or complex"
    if is_image(field):
        return "camera"
    if is_camera(field):
        return "depth image"
    return "vector" if field.shape else "number"


def common_form(
    name: str, fields: Mapping[int, Field], width: int | None, size: tuple[int, int] | None
) -> Form:
    """`fields` are by the number of each part that has one. With none, it is text."""
    kinds = {part: kind_of(field) for part, field in fields.items()}
    kind = "vector" if "vector" in kinds.values() else next(iter(kinds.values()), "text")
    for part, own in kinds.items():
        if own == "ragged or complex":
            raise SchemaError(f"part {part}: field {name!r} is {own}; leave it out of fields")
        if own != kind and (own, kind) != ("number", "vector"):
            raise SchemaError(f"part {part}: field {name!r} is a {own}, and in another a {kind}")
    if kind == "vector":
        return Form(kind, (_width(name, fields, width),), np.float32)
    dtype = object if kind == "text" else np.result_type(*(f.dtype for f in fields.values()))
    if kind in ("text", "number"):
        return Form(kind, (), np.float32 if np.dtype(dtype).kind == "f" else dtype)
    channels = 3 if kind == "camera" else max(size_of(f.shape)[2] for f in fields.values())
    return Form(kind, (*(size or _size(name, fields)), channels), dtype)


def _width(name: str, fields: Mapping[int, Field], width: int | None) -> int:
    part = max(fields, key=lambda each: width_of(fields[each]))
    if width is not None and width < (own := width_of(fields[part])):
        raise SchemaError(f"part {part}: field {name!r} has {own} elements, and width is {width}")
    return width or width_of(fields[part])


def _size(name: str, fields: Mapping[int, Field]) -> tuple[int, ...]:
    (first, size), *others = ((part, size_of(f.shape)[:2]) for part, f in fields.items())
    for part, own in others:
        if own != size:
            raise SchemaError(
                f"part {part}: field {name!r} is {own[0]}x{own[1]}, and in part {first} "
                f"{size[0]}x{size[1]}; image_size= gives them one size"
            )
    return size


def _letterbox(picture: Array, out: Array) -> None:
    """Scale a picture until it touches two edges, and centre it."""
    scale = min(out.shape[0] / picture.shape[0], out.shape[1] / picture.shape[1])
    height, width = (max(round(side * scale), 1) for side in picture.shape[:2])
    top, left = (out.shape[0] - height) // 2, (out.shape[1] - width) // 2
    resize(picture, out[top : top + height, left : left + width])
