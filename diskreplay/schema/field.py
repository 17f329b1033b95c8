"""The description of one field."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from diskreplay import checks
from diskreplay.errors import SchemaError, UsageError
from diskreplay.legacy import Unpickled

TEXT = np.dtype(str)
MAX_VALUE_BYTES = 2**30
MAX_DIMENSIONS = 16

_ASSUMED_RAGGED_BYTES = 64


@dataclass(frozen=True, init=False, repr=False)
class Field(Unpickled):
    """The shape and dtype of one step's value.

    Args:
        shape: without the time dimension. A first dimension of None makes the field ragged.
        dtype: a NumPy boolean or numeric dtype, or `str` for text.
        mutable: whether `update` may change it. A step may leave it out, and gets zeros.
        compression: "zstd", "blosc" (shuffled), None, or "auto": zstd unless it gains little.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    mutable: bool
    compression: str | None

    def __init__(
        self, shape: Any, dtype: Any, mutable: bool = False, compression: str | None = "auto"
    ) -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _checked_dtype(dtype))
        object.__setattr__(self, "mutable", bool(mutable))
        object.__setattr__(self, "compression", compression)
        try:
            checks.one_of("compression", compression, ("auto", "zstd", "blosc", None))
        except UsageError as error:
            raise SchemaError(str(error)) from None
        if is_text(self) and self.shape:
            raise SchemaError(f"a text field holds one string a step, not shape {self.shape}")
        if mutable and varies(self):
            raise SchemaError("a ragged or text field cannot be mutable")
        if item_bytes(self) > MAX_VALUE_BYTES:
            raise SchemaError(f"shape {self.shape} is over the limit of 1 GiB for one value")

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


def item_bytes(field: Field) -> int:
    """The size of one value, or of one element of a ragged value."""
    return math.prod(size for size in field.shape if size is not None) * field.dtype.itemsize


def step_bytes(fields: list[Field]) -> int:
    """About how much memory a step of these fields takes."""
    return sum(_ASSUMED_RAGGED_BYTES if varies(field) else item_bytes(field) for field in fields)


def field_to_json(field: Field) -> dict[str, Any]:
    return {
        "shape": list(field.shape),
        "dtype": field.dtype.name,
        "mutable": field.mutable,
        "compression": field.compression,
    }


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
