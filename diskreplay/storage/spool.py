"""A column that is filled in any order, and may be larger than memory."""

import os
import tempfile
from typing import Self

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs import frames
from diskreplay.native.maps import scratch_array
from diskreplay.schema.casts import object_column, value_bytes, value_of
from diskreplay.schema.field import Field, is_lossy, varies


class Spool:
    """Values as the tail holds them, in nameless files. Objects lie end to end, as bytes."""

    def __init__(self, scratch: str | None, field: Field, count: int) -> None:
        self._field, self._file = field, None
        if varies(field) or is_lossy(field):
            self._file = tempfile.TemporaryFile(dir=scratch, prefix="tmp-")  # noqa: SIM115
            self._rows = scratch_array(scratch, (count, 2), np.int64)  # Offsets and sizes.
        else:
            self._rows = scratch_array(scratch, (count, *field.shape), field.dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._file:
            self._file.close()

    @property
    def values(self) -> Array:
        """All of them, for a field of fixed size, or for text. Text that was not put is empty."""
        return self._rows if self._file is None else self.get(np.arange(len(self._rows)))

    def put(self, places: Array, column: Array) -> None:
        if self._file is None:
            self._rows[places] = column
            return
        for place, value in zip(places.tolist(), column, strict=True):
            content = frames.pack([value]) if is_lossy(self._field) else value_bytes(value)
            self._rows[place] = self._file.tell(), self._file.write(content)
        self._file.flush()

    def get(self, places: Array) -> Array:
        if self._file is None:
            return self._rows[places]
        stored = (
            os.pread(self._file.fileno(), size, at) for at, size in self._rows[places].tolist()
        )
        return object_column(list(map(self._value, stored)))

    def _value(self, content: bytes) -> object:
        if is_lossy(self._field):
            return frames.unpack(content, 1)[0]
        return value_of(self._field, content)
