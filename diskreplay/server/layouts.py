"""Values as they travel: a *layout*, which is JSON, and the raw bytes of their arrays.

Batches of one kind have the same layout, so the function that rebuilds them is made only once.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from diskreplay.base import checks
from diskreplay.batch import Array, Batch, Episode
from diskreplay.errors import UsageError
from diskreplay.schema import nesting

ALIGNMENT = 16

# Rebuilds a value from the bytes of its arrays.
Build = Callable[[Array], Any]

_SCALARS = frozenset({type(None), bool, int, float, str})
_CODES = {np.dtype(code): np.dtype(code).str for code in "?bBhHiIqQefdFD"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_PADDING = [np.zeros(size, np.uint8) for size in range(ALIGNMENT)]
_BATCHES: dict[str, type[Batch]] = {"batch": Batch, "episode": Episode}


class Encoder:
    """Turns values into layouts, and collects their arrays.

    Args:
        copy: whether the caller may change the arrays before they are sent.
        size: how many bytes come before the first array.
    """

    def __init__(self, copy: bool, size: int = 0) -> None:
        self.parts: list[Any] = []
        self.size, self._copy = size, copy

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and (code := _CODES.get(value.dtype)):
            return "array", self._array(value, code)
        if kind in _SCALARS:
            return value
        if kind is dict:
            return "dict", self._items(value)
        if isinstance(value, tuple | list):
            return "list" if isinstance(value, list) else "tuple", list(map(self.encode, value))
        return self._unusual(value)

    def encode_result(self, value: Any) -> Any:
        """Here a batch keeps its attributes. Among a call's arguments, it is only its fields."""
        if isinstance(value, Batch):
            return "episode" if isinstance(value, Episode) else "batch", self._items(vars(value))
        if type(value) is list:
            return "list", list(map(self.encode_result, value))
        return self.encode(value)

    def _items(self, values: Mapping[Any, Any]) -> list[Any]:
        return [
            (key if type(key) is str else checks.label("a key", key), self.encode(item))
            for key, item in values.items()
        ]

    def _unusual(self, value: Any) -> Any:
        if isinstance(value, str):
            return str(value)
        if isinstance(value, bytes | bytearray):
            return "bytes", self._array(np.frombuffer(value, np.uint8), "|u1")
        if nesting.is_branch(value):
            return "dict", self._items(nesting.as_step(value))
        if isinstance(value, Iterable) and not hasattr(value, "__array__"):
            return self.encode(list(value))
        array = checks.as_array(value)
        if array.dtype.kind in "UT" and not array.ndim:
            return str(array)
        if array.dtype.kind in "OUT" and array.ndim:
            kind = "text" if array.dtype.kind == "U" else "objects"
            return kind, (array.shape, list(map(self.encode, array.flat)))
        if (dtype := array.dtype.newbyteorder("=")) not in _CODES:
            raise UsageError(f"it holds {value!r:.60}, where an array, a number or text is due")
        kind = "number" if isinstance(value, np.generic) else "array"
        return kind, self._array(array.astype(dtype, copy=False), _CODES[dtype])

    def _array(self, array: Array, code: str) -> tuple[Any, ...]:
        offset, size = self.size, array.nbytes
        self.parts.append(array.copy() if self._copy or not array.flags.c_contiguous else array)
        if padding := -size % ALIGNMENT:
            self.parts.append(_PADDING[padding])
        self.size = offset + size + padding
        return code, array.shape, offset


def builder(layout: Any) -> Build:
    """For a layout that has been through JSON. The arrays that it builds are views of the bytes."""
    if type(layout) is not list:
        return lambda data: layout
    kind, content = layout
    if kind == "array":
        return _array_builder(*content)
    if kind == "dict":
        return _dict_builder(content)
    if kind in ("list", "tuple"):
        builds, collect = list(map(builder, content)), list if kind == "list" else tuple
        return lambda data: collect([build(data) for build in builds])
    if kind in ("number", "bytes"):
        build = _array_builder(*content)
        return lambda data: build(data)[()] if kind == "number" else build(data).tobytes()
    if kind in ("objects", "text"):
        return _objects_builder(object if kind == "objects" else str, *content)
    return _batch_builder(_BATCHES[kind], _dict_builder(content))


def _array_builder(code: str, shape: list[int], offset: int) -> Build:
    if min([offset, *shape]) < 0 or offset % ALIGNMENT:
        raise ValueError(f"no array has the shape {shape} and the offset {offset}")
    dtype, dimensions = _DTYPES[code], tuple(shape)
    return lambda data: np.ndarray(dimensions, dtype, data, offset)


def _dict_builder(items: list[Any]) -> Build:
    template = dict(items)
    builds = [(key, builder(item)) for key, item in items if type(item) is list]

    def build(data: Array) -> dict[Any, Any]:
        result = template.copy()
        for key, build_item in builds:
            result[key] = build_item(data)
        return result

    return build


def _objects_builder(dtype: type, shape: list[int], items: list[Any]) -> Build:
    builds = list(map(builder, items))

    def build(data: Array) -> Array:
        flat = np.fromiter((build_item(data) for build_item in builds), object, len(builds))
        return flat.reshape(shape).astype(dtype, copy=False)

    return build


def _batch_builder(kind: type[Batch], build_attributes: Build) -> Build:
    def build(data: Array) -> Batch:
        batch = object.__new__(kind)
        batch.__dict__ = build_attributes(data)
        return batch

    return build
