"""An actor's calls, as they wait to be sent."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import SchemaError, UsageError
from diskreplay.schema import nesting
from diskreplay.schema.casts import cast_column, infer_field
from diskreplay.schema.steps import Name
from diskreplay.server import wire
from diskreplay.server.layouts import Encoder

# A message takes no further call once it has this many bytes.
MESSAGE_BYTES = 2**21

_SCALARS = {"?": (bool, np.bool_), "l": (int, np.int64), "d": (float, np.float64)}


@dataclass
class Call:
    """A call to the buffer, or a run of single adds. Each of those has a number of its own.

    Attributes:
        count: how many numbers it takes, from `first` on.
        size: its bytes on the wire.
        safe_at: once it is applied, the number of a commit that is sure to hold it.
    """

    header: dict[str, Any]
    parts: list[Array]
    steps: int
    size: int
    count: int = 1
    first: int = 0
    safe_at: int = 0

    @classmethod
    def of(cls, name: str, steps: int, arguments: Mapping[str, Any], copy: bool = True) -> "Call":
        encoder, encoded = Encoder(copy), {}
        for key, value in arguments.items():
            try:
                encoded[key] = encoder.encode(value)
            except UsageError as error:
                raise SchemaError(f"{name} cannot send {key}: {error}") from None
        header = {"name": name, "arguments": encoded, "bytes": encoder.size}
        text_size = len(json.dumps(header))
        wire.require_fit(name, text_size, encoder.size)
        return cls(header, encoder.parts, steps, text_size + encoder.size)

    @property
    def last(self) -> int:
        return self.first + self.count - 1


class Rows:
    """Single adds whose values have the same types and shapes, gathered into columns.

    Nothing is rounded here: the learner casts them, as it alone knows the schema.
    """

    def __init__(self, step: Mapping[str, Any], entry: tuple[Name, float], most: int) -> None:
        firsts = {name: _column(name, value) for name, value in nesting.flatten(step).items()}
        self._outline = nesting.outline_of(step)
        self._is_flat = step.keys() == firsts.keys()  # Keys that are numbers differ from names.
        self._step_bytes = sum(column.nbytes for column in firsts.values())
        self.room = max(min(most, MESSAGE_BYTES // max(self._step_bytes, 1)), 1)
        self._fields, self._varying_bytes = [], 0
        for name, first in firsts.items():
            shape, dtype = first.shape[1:], first.dtype
            scalars = () if shape else _SCALARS.get(dtype.char, (dtype.type,))
            self._fields.append((name, np.empty((self.room, *shape), dtype), scalars, dtype, shape))
        self.entries: list[tuple[Name, float]] = []  # Each step's stream and priority.
        self.copy(step)
        self.entries.append(entry)

    @property
    def steps(self) -> int:
        return len(self.entries)

    @property
    def size(self) -> int:
        return self.steps * self._step_bytes + self._varying_bytes

    def copy(self, step: Mapping[str, Any]) -> bool:
        """Fill the next row, which counts once it has an entry. False if the step does not fit."""
        row = len(self.entries)
        if not self._is_flat:
            step = nesting.flatten(step)
        for name, column, scalars, dtype, shape in self._fields:
            value: Any = step.get(name)
            kind = type(value)
            if (
                (value.dtype == dtype and value.shape == shape and dtype.kind != "O")
                if kind is np.ndarray
                else (kind in scalars and (kind is not int or -(2**63) <= value < 2**63))
            ):
                column[row] = value
            elif value is None or nesting.is_branch(value):
                return False
            elif (one := _column(name, value)).dtype == dtype and one.shape[1:] == shape:
                column[row] = one[0]
                if dtype.kind == "O":
                    self._varying_bytes += len(one[0])
                    self.room = self.room if self.size < MESSAGE_BYTES else row + 1
            else:
                return False
        return len(step) == len(self._fields)

    def as_call(self) -> Call:
        streams, priorities = zip(*self.entries, strict=True)
        names = {name: number for number, name in enumerate(dict.fromkeys(streams))}
        columns = {name: column[: self.steps] for name, column, *_ in self._fields}
        arguments = {
            "steps": nesting.nest(self._outline, columns),
            "streams": list(names),
            "rows": np.array([names[name] for name in streams]),
            "priorities": np.array(priorities),
        }
        # A copy lets go of columns that are mostly empty.
        call = Call.of("add", self.steps, arguments, copy=2 * self.steps < self.room)
        call.count = self.steps
        return call


def _column(name: str, value: Any) -> Array:
    """One value, exactly as given, as a column."""
    if isinstance(value, bytes | bytearray):
        return np.array([bytes(value)], object)
    return cast_column(name, infer_field(name, [value]), [value])
