"""Columns that are read a block at a time, so that memory does not follow an episode's length."""

import math
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from diskreplay.batch import Array
from diskreplay.codecs.lossy import size_of
from diskreplay.formats.containers.text import plain

BLOCK_BYTES = 2**22
Read = Callable[[int, int], Array]


class Column(ABC):
    """An array in a file. `item_bytes` is the size of one value."""

    shape: tuple[int, ...]
    item_bytes: int

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Some rows."""

    def whole(self) -> Array:
        return self.read(0, self.shape[0])

    def value(self) -> Any:
        """All of it, as metadata."""
        return plain(self.whole())


class Rows:
    """Stands in for an array. Slicing reads nothing, and `np.asarray` reads.

    Attributes:
        jpegs: for pictures that are kept as JPEG, the bytes of each.
    """

    def __init__(
        self, read: Read, shape: Sequence[int], dtype: Any, jpegs: "Rows | None" = None
    ) -> None:
        self._read, self.shape, self.dtype, self.jpegs = read, tuple(shape), np.dtype(dtype), jpegs
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, part: slice) -> "Rows":
        first, end, _ = part.indices(len(self))
        shape = (max(end - first, 0), *self.shape[1:])
        jpegs = None if self.jpegs is None else self.jpegs[part]
        return Rows(lambda a, b: self._read(first + a, first + b), shape, self.dtype, jpegs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self._read(0, len(self)) if len(self) else np.zeros(self.shape, self.dtype)

    def reshape(self, length: int, *shape: int) -> "Rows":
        if math.prod(shape) != math.prod(self.shape[1:]):
            raise ValueError(f"rows of shape {self.shape[1:]} are not of shape {shape}")
        return self.mapped(lambda block: block.reshape(len(block), *shape), shape, self.dtype)

    def astype(self, dtype: Any) -> "Rows":
        return self.mapped(lambda block: block.astype(dtype, copy=False), self.shape[1:], dtype)

    def mapped(self, change: Callable[[Array], Any], shape: Sequence[int], dtype: Any) -> "Rows":
        jpegs = self.jpegs if dtype == self.dtype else None
        return Rows(lambda a, b: change(self._read(a, b)), (len(self), *shape), dtype, jpegs)


Values: TypeAlias = Array | Rows


def on_demand(read: Read, count: int) -> Values:
    """Rows that `read` gives. They are read now, unless they are large or may be."""
    first = read(0, min(count, 1))
    is_encoded = first.dtype == object and isinstance(next(first.flat, None), bytes | np.ndarray)
    if not is_encoded and (first.ndim < 2 or first.nbytes * count <= BLOCK_BYTES):
        return read(0, count)
    return Rows(read, (count, *first.shape[1:]), first.dtype)


def joined(parts: Sequence[Values]) -> Values:
    if not any(isinstance(part, Rows) for part in parts):
        return np.concatenate(parts)
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"the rows of a field differ in shape: {sorted(shapes)}")
    starts = [0, *accumulate(map(len, parts))]
    dtype = np.result_type(*{part.dtype for part in parts})

    def read(start: int, stop: int) -> Array:
        places = range(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop))
        cuts = [parts[n][max(start - starts[n], 0) : stop - starts[n]] for n in places]
        return np.concatenate([np.asarray(cut) for cut in cuts], dtype=dtype)

    encoded = [part.jpegs for part in parts if isinstance(part, Rows) and part.jpegs is not None]
    jpegs: Any = joined(encoded) if len(encoded) == len(parts) else None
    return Rows(read, (starts[-1], *parts[0].shape[1:]), dtype, jpegs)


def as_rgb(pictures: Values) -> Values:
    """Grey or RGB pictures of any layout, as `[height, width, 3]`."""
    if pictures.shape[3:] == (3,):
        return pictures
    shape = (*size_of(pictures.shape[1:])[:2], 3)
    if isinstance(pictures, Rows):
        return pictures.mapped(as_rgb, shape, np.uint8)
    last = pictures[..., None] if pictures.ndim == 3 else pictures
    last = last if last.shape[3] == 1 else last.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(np.broadcast_to(last, (len(last), *shape)))


def from_rgb(pictures: Values, shape: tuple[int, ...]) -> Values:
    """The reverse of `as_rgb`, for pictures that had this shape."""
    if isinstance(pictures, Rows):
        return pictures.mapped(lambda block: from_rgb(block, shape), shape, np.uint8)
    if size_of(shape)[2] == 1:
        return pictures[..., 0].reshape(len(pictures), *shape)
    return pictures.transpose(0, 3, 1, 2)


def spans(length: int, columns: Iterable[Values]) -> Iterator[slice]:
    """Slices that divide some columns into blocks."""
    step = max(BLOCK_BYTES * length // max(sum(column.nbytes for column in columns), 1), 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def in_blocks(values: Values) -> Iterator[Array]:
    return (np.asarray(values[span]) for span in spans(len(values), [values]))


class ReadAhead:
    """Keeps the rows that it last read from a column, and reads ahead.

    So short episodes do not each decode the same chunk, and the row that `obs` and `next_obs`
    share does not send a compressed stream back to its start.
    """

    def __init__(self, column: Column) -> None:
        self._column, self._start = column, 0
        self._rows: Array = np.zeros(0)
        self._ahead = BLOCK_BYTES // 2 // max(math.prod(column.shape[1:]) * column.item_bytes, 64)

    def rows(self, start: int = 0, stop: int | None = None) -> Values:
        count = (self._column.shape[0] if stop is None else stop) - start
        return on_demand(lambda a, b: self.read(start + a, start + b), count)

    def read(self, start: int, stop: int) -> Array:
        end = self._start + len(self._rows)
        if start < self._start or stop > end:
            kept = self._rows[start - self._start :] if self._start <= start < end else None
            until = min(max(stop, start + self._ahead), self._column.shape[0])
            fresh = self._column.read(start if kept is None else end, until)
            self._rows = fresh if kept is None else np.concatenate([kept, fresh])
            self._start = start
        return self._rows[start - self._start : stop - self._start]


class Pieces:
    """Holds the pieces of an episode until its end is found: in RAM at first, then in a file."""

    def __init__(self) -> None:
        self._pieces: list[dict[str, Values]] = []
        self._held = 0
        self._file: Any = None

    def add(self, piece: dict[str, Array]) -> None:
        self._pieces.append({name: self._kept(values) for name, values in piece.items()})

    def uneven(self) -> set[str]:
        """The columns that some piece lacks."""
        return {name for piece in self._pieces for name in piece.keys() ^ self._pieces[0].keys()}

    def columns(self) -> dict[str, Values]:
        return {name: joined([piece[name] for piece in self._pieces]) for name in self._pieces[0]}

    def _kept(self, values: Array) -> Values:
        self._held += values.nbytes
        if self._held <= BLOCK_BYTES or values[:1].nbytes < 256 or values.dtype == object:
            return values.copy()
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        at, size, dtype, shape = self._file.seek(0, 2), values[0].nbytes, values.dtype, values.shape
        self._file.write(values.tobytes())

        def read(start: int, stop: int) -> Array:
            self._file.seek(at + start * size)
            content = self._file.read((stop - start) * size)
            return np.frombuffer(content, dtype).reshape(-1, *shape[1:])

        return Rows(read, shape, dtype)
