"""Ragged and text columns: objects in memory, flat values and lengths at rest."""

import numpy as np

from diskreplay.batch import Array
from diskreplay.schema.casts import object_column, value_bytes
from diskreplay.schema.field import Field, is_text


def blank_value(field: Field) -> Array | str:
    return "" if is_text(field) else np.zeros((0, *field.shape[1:]), field.dtype)


def value_size(value: Array | str) -> int:
    return len(value) if isinstance(value, str) else value.nbytes


def pack(field: Field, column: Array) -> tuple[Array, Array]:
    """The values end to end, and the length of each. Text becomes UTF-8."""
    if is_text(field):
        encoded = [value_bytes(value) for value in column]
        return np.frombuffer(b"".join(encoded), np.uint8), np.array(list(map(len, encoded)), "i8")
    values = np.concatenate([blank_value(field), *column])
    return values, np.array(list(map(len, column)), np.int64)


def unpack(field: Field, flat: Array, lengths: Array) -> Array:
    """The inverse of `pack`, from the values' bytes."""
    ends = np.cumsum(lengths).tolist()
    bounds = zip([0, *ends], ends, strict=False)
    if is_text(field):
        text = flat.tobytes()
        return object_column([text[a:b].decode(errors="surrogatepass") for a, b in bounds])
    values = np.ndarray((ends[-1] if ends else 0, *field.shape[1:]), field.dtype, flat)
    return object_column([values[a:b] for a, b in bounds])


def pad(field: Field, column: Array) -> tuple[Array, Array]:
    """Ragged values of any outer shape, zero-padded to the longest, and their lengths."""
    lengths = np.array([len(value) for value in column.flat], np.int64)
    padded = np.zeros((len(lengths), lengths.max(initial=0), *field.shape[1:]), field.dtype)
    for row, value in zip(padded, column.flat, strict=True):
        row[: len(value)] = value
    return padded.reshape(*column.shape, *padded.shape[1:]), lengths.reshape(column.shape)
