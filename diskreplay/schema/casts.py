"""Turning what a caller gives into a field's column, without loss. Columns are time first."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from diskreplay import codecs
from diskreplay.base.checks import as_array, is_tensor, misfits, refuse_masked
from diskreplay.batch import Array, Batch
from diskreplay.codecs import jpeg
from diskreplay.codecs.frames import Frame
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema.field import Field, is_lossy, is_ragged, is_text, item_bytes

_NUMBERS = "biufc"
_READY = bytes, bytearray


def infer_field(name: str, values: Any) -> Field:
    """The field that holds a column exactly."""
    if _holds_text(values):
        return Field((), str)
    array = _numeric(name, values)
    try:
        return Field(array.shape[1:], array.dtype)
    except SchemaError as error:
        raise SchemaError(f"field {name!r}: {error}") from None


def holds_jpegs(values: Any) -> bool:
    return isinstance(_first(values), _READY)


def jpeg_field(name: str, values: Any) -> Field:
    """The field for a column of ready JPEGs."""
    with _naming(name):
        return Field(jpeg.shape_of(bytes(_first(values))), np.uint8)


def cast_column(name: str, field: Field, values: Any, lenient: bool = False) -> Array:
    """A column of `field`. `lenient` lets rewards round, and lets any number be a flag."""
    if is_text(field):
        _refuse_masked(name, values)
        return object_column([_text(name, value) for value in values])
    if is_ragged(field):
        return object_column([_ragged(name, field, value) for value in values])
    if is_lossy(field):
        return object_column(_frames(name, field, values))
    return _fixed(name, field, values, lenient)


def _fixed(name: str, field: Field, values: Any, lenient: bool = False) -> Array:
    array = _numeric(name, values)
    if array.shape[1:] != field.shape and len(array):
        raise _wrong_shape(name, field, array.shape[1:])
    return _cast(name, array, field.dtype, lenient).reshape(len(array), *field.shape)


def column_length(name: str, values: Any) -> int:
    try:
        if not isinstance(values, str | bytes):
            return len(values)
    except TypeError:
        pass
    raise SchemaError(f"field {name!r} needs one value for each step, not {values!r:.60}")


def object_column(values: list[Any]) -> Array:
    column = np.empty(len(values), object)
    for row, value in enumerate(values):
        column[row] = value
    return column


def unpadded(batch: Batch, name: str) -> Array:
    """One field of a batch. Ragged values come as objects, without their padding."""
    if name not in batch.lengths:
        return batch[name]
    padded = zip(batch[name], batch.lengths[name], strict=True)
    return object_column([value[:length] for value, length in padded])


def value_bytes(value: Array | str) -> bytes:
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value.tobytes()


def value_of(field: Field, content: bytes) -> Array | str:
    """The inverse of `value_bytes`, for a ragged or text field."""
    if is_text(field):
        return content.decode(errors="surrogatepass")
    return np.frombuffer(content, field.dtype).reshape(
        len(content) // max(item_bytes(field), 1), *field.shape[1:]
    )


def _first(values: Any) -> Any:
    first = None if hasattr(values, "detach") else next(iter(values), None)
    return first[()] if isinstance(first, np.ndarray) else first


def _holds_text(values: Any) -> bool:
    return isinstance(_first(values), str)


def _frames(name: str, field: Field, values: Any) -> list[Frame]:
    """Pixels stay the caller's until the step is stored."""
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        return [_frame(name, field, value) for value in values]
    return [Frame(pixels) for pixels in _fixed(name, field, values)]


def _frame(name: str, field: Field, value: Any) -> Frame:
    if isinstance(value, _READY) and (codec := codecs.lossy(field.compression)):
        with _naming(name):
            return codec.ready_frame(bytes(value), field.shape)
    if isinstance(value, Frame):
        return value
    return Frame(_fixed(name, field, value[None] if type(value) is np.ndarray else [value])[0])


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except ValueError as error:
        raise SchemaError(f"field {name!r}: {error}") from None


def _numeric(name: str, values: Any) -> Array:
    try:
        if isinstance(values, np.ndarray) and values.dtype == object and values.ndim:
            refuse_masked(values)
            values = list(values)
        if isinstance(values, list) and values and is_tensor(values[0]):
            values = [as_array(value) for value in values]
        array = as_array(values)
    except UsageError as error:
        raise SchemaError(f"field {name!r}: {error}") from None
    except (ValueError, TypeError, RuntimeError) as error:
        for bad in misfits(values, _NUMBERS):
            raise _not_a_number(name, bad) from None
        raise SchemaError(
            f"field {name!r} is not a regular array; if its length varies, declare it ragged, "
            f"as in schema={{{name!r}: dr.Field((None, ...), dtype)}} ({error})"
        ) from None
    if array.dtype.kind not in _NUMBERS:
        raise _not_a_number(name, next(misfits(values, _NUMBERS), array.dtype))
    if isinstance(values, list) and array.dtype == np.float64:
        _refuse_rounded_integers(name, values, array)
    return array


def _refuse_masked(name: str, values: Any) -> None:
    try:
        refuse_masked(values)
    except UsageError as error:
        raise SchemaError(f"field {name!r}: {error}") from None


def _refuse_rounded_integers(name: str, values: list[Any], array: Array) -> None:
    """NumPy makes a list that mixes huge integers with others float64, and says nothing."""
    huge = np.abs(array) >= 2**53
    if huge.any():
        for value in np.array(values, object)[huge]:
            if isinstance(value, int | np.integer) and int(float(value)) != int(value):
                raise SchemaError(f"field {name!r}: {value} would be rounded among these values")


def _cast(name: str, array: Array, dtype: np.dtype[Any], lenient: bool) -> Array:
    if array.dtype == dtype:
        return array
    source, target = array.dtype.kind, dtype.kind
    if "c" in (source, target) and source + target not in ("fc", "cc"):
        raise SchemaError(f"field {name!r} is {dtype}, and got {array.dtype} values")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if target == "b" and lenient:
            kept = array == array
        elif source + target in ("ff", "fc", "cc") or lenient:
            kept = np.isfinite(result) | ~np.isfinite(array)
        else:
            kept = (result.astype(array.dtype) == array) & (result == array)
    if not kept.all():
        raise SchemaError(
            f"field {name!r} is {dtype}, which cannot hold the {array.dtype} value "
            f"{array[~kept].flat[0]}; give it a wider dtype, as with schema="
        )
    return result


def _text(name: str, value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, str):
        raise SchemaError(f"field {name!r} is text, and got {value!r:.60}")
    return str(value)


def _ragged(name: str, field: Field, value: Any) -> Array:
    array = _numeric(name, value)
    if array.shape == (0,):
        return np.zeros((0, *field.shape[1:]), field.dtype)
    if array.ndim == 0 or array.shape[1:] != field.shape[1:]:
        raise _wrong_shape(name, field, array.shape)
    return np.array(_cast(name, array, field.dtype, False), order="C")


def _not_a_number(name: str, value: Any) -> SchemaError:
    return SchemaError(
        f"field {name!r} holds {value!r:.60}, "
        "where an array, a tensor or a number of at most 64 bits is due"
        + "; a field with compression='jpeg' takes JPEGs as bytes"
        * isinstance(value, _READY)
    )


def _wrong_shape(name: str, field: Field, shape: tuple[int, ...]) -> SchemaError:
    message = f"field {name!r} has shape {field.shape}, and got shape {shape}"
    if shape and len(shape) == len(field.shape) and shape[1:] == field.shape[1:]:
        ragged = (None, *shape[1:])
        message += f"; to let its length vary, declare it as dr.Field({ragged}, '{field.dtype}')"
    return SchemaError(message)
