"""The description of one field."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from diskreplay import codecs
from diskreplay.codecs import settings
from diskreplay.codecs.settings import Compression
from diskreplay.errors import SchemaError, UsageError

TEXT = np.dtype(str)
MAX_VALUE_BYTES = 2**30
MAX_DIMENSIONS = 16

_ASSUMED_RAGGED_BYTES = 64


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """The shape, dtype and storage of one step's value of a field.

    Args:
        shape: the shape without the time dimension. A first dimension of None makes the field
            ragged.
        dtype: a NumPy boolean or numeric dtype, or `str` for text.
        mutable: whether `Buffer.update` may change it. A step may leave it out, and then gets
            zeros or empty text.
        compression: "zstd", "blosc" (with byte shuffling), None, or "auto", which is zstd unless
            that gains little. For frames there are also "delta", which is exact, and the lossy
            "jpeg" and "h264". A `Jpeg` or an `H264` gives those other settings. "depth" is exact,
            and is for uint16 images.

    Raises: `SchemaError` if the shape, dtype or codec is invalid, or if they do not go together: a
    ragged field cannot be mutable, and a lossy codec needs uint8 pictures that are grey or
    RGB.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    mutable: bool
    compression: Compression

    def __init__(
        self,
        shape: int | Sequence[int | None],
        dtype: Any,
        mutable: bool = False,
        compression: Compression = "auto",
    ) -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _checked_dtype(dtype))
        object.__setattr__(self, "mutable", bool(mutable))
        try:
            object.__setattr__(self, "compression", settings.checked(compression))
        except UsageError as error:
            raise SchemaError(str(error)) from None
        if is_text(self) and self.shape:
            raise SchemaError(f"a text field holds one string a step, not shape {self.shape}")
        if mutable and is_ragged(self):
            raise SchemaError("a ragged field cannot be mutable")
        if item_bytes(self) > MAX_VALUE_BYTES:
            raise SchemaError(f"shape {self.shape} is over the limit of 1 GiB for one value")
        _check_codec(self)

    def __repr__(self) -> str:
        extras = ", mutable=True" * self.mutable
        extras += f", compression={self.compression!r}" * (self.compression != "auto")
        return f"Field({self.shape}, {self.dtype.name!r}{extras})"


def is_text(field: Field) -> bool:
    return field.dtype.kind == "U"


def is_ragged(field: Field) -> bool:
    return field.shape[:1] == (None,)


def varies(field: Field) -> bool:
    """Whether values differ in size. In memory, such a column is an array of objects."""
    return is_text(field) or is_ragged(field)


def table_dtype(field: Field) -> np.dtype[Any]:
    """What the index holds for a mutable field. For text, that is a code."""
    return np.dtype(np.uint64) if is_text(field) else field.dtype


def is_number(field: Field | None) -> bool:
    """Whether there is such a field, and it holds one real number a step."""
    if field is None or varies(field):
        return False
    return math.prod(field.shape) == 1 and field.dtype.kind != "c"


def item_bytes(field: Field) -> int:
    """The size of one value, or of one element of a ragged value."""
    return math.prod(size for size in field.shape if size is not None) * field.dtype.itemsize


def step_bytes(fields: list[Field]) -> int:
    """About how much memory a step of these fields takes."""
    return sum(_ASSUMED_RAGGED_BYTES if varies(field) else item_bytes(field) for field in fields)


def held_bytes(fields: list[Field]) -> int:
    """As `step_bytes`, but with the pictures of lossy fields encoded, as the store holds them."""
    return sum(step_bytes([f]) // codecs.for_field(f.compression).usual_ratio for f in fields)


def is_lossy(field: Field) -> bool:
    """In the tail, such a column is an array of `Frame`s."""
    return settings.is_lossy(field.compression)


def is_image_for(compression: Compression, field: Field) -> bool:
    """Whether a field holds the kind of image that a codec is meant for."""
    dtype = np.uint16 if compression == "depth" else np.uint8
    return field.dtype == dtype and not field.mutable and settings.is_picture(field.shape)


def require_codec(field: Field) -> None:
    """Raise `UsageError` unless its values can be encoded here. This loads any library."""
    codecs.for_field(field.compression).require(field.shape)


def field_from_json(stored: dict[str, Any]) -> Field:
    compression: Any = settings.from_json(stored.get("compression", "auto"))
    return Field(**stored | {"compression": compression})


def field_to_json(field: Field) -> dict[str, Any]:
    return {
        "shape": list(field.shape),
        "dtype": field.dtype.name,
        "mutable": field.mutable,
        "compression": settings.to_json(field.compression),
    }


def _check_codec(field: Field) -> None:
    what = f"{field.dtype.name} of shape {field.shape}"
    if field.compression == "delta" and varies(field):
        raise SchemaError(f"compression 'delta' needs values of one size, not {what}")
    if field.compression == "depth" and not is_image_for("depth", field):
        what = "a mutable field" if field.mutable else what
        raise SchemaError(f"compression 'depth' needs uint16 images, grey or RGB, not {what}")
    if is_lossy(field) and (field.dtype != np.uint8 or not settings.is_picture(field.shape)):
        raise SchemaError(
            f"compression {field.compression!r} needs pictures, which are uint8 and grey or RGB, "
            f"not {what}"
        )
    if is_lossy(field) and field.mutable:
        raise SchemaError(f"a mutable field cannot have the lossy codec {field.compression!r}")


def _checked_shape(shape: Any) -> tuple[Any, ...]:
    sizes = (shape,) if isinstance(shape, Integral) else shape
    if isinstance(sizes, tuple | list) and len(sizes) <= MAX_DIMENSIONS:
        fixed = sizes[1:] if sizes and sizes[0] is None else sizes
        if all(isinstance(size, Integral) and int(size) >= 0 for size in fixed):
            return tuple(None if size is None else int(size) for size in sizes)
    raise SchemaError(
        f"a shape is up to {MAX_DIMENSIONS} sizes, of which only the first may be None, "
        f"not {shape!r}"
    )


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        result = np.dtype(str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype)
    except (TypeError, ValueError, SyntaxError):
        result = None
    if result is not None and result.kind in "UT":
        return TEXT
    if dtype is None or result is None or result.kind not in "biufc" or result.char in "gG":
        raise SchemaError(f"dtype {dtype!r} cannot be stored; use booleans, numbers or str")
    return np.dtype(result.name)
