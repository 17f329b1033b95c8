"""A connector's state as JSON, exactly and with no pickle."""

import base64
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from diskreplay.base.checks import as_array
from diskreplay.errors import UsageError, import_extra


def encode(value: Any) -> Any:
    """Scalars stay as they are. All else becomes `[kind, content]`."""
    if isinstance(value, np.ndarray | np.generic):
        return ["array" if isinstance(value, np.ndarray) else "scalar", _encode_array(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Mapping):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [encode(item) for item in value]]
    if hasattr(value, "detach"):
        return ["tensor", _encode_array(value)]
    raise UsageError(
        f"a {type(value).__name__} cannot be stored; state may hold numbers, text, bytes, arrays "
        "and tensors, in dicts, lists and tuples"
    )


def copied(state: Any) -> Any:
    """As `deepcopy`, which takes several times as long for the usual kinds."""
    kind = type(state)
    if kind is dict:
        return {key: copied(item) for key, item in state.items()}
    if kind in (int, float, str, bool):
        return state
    return state.copy() if kind is np.ndarray and state.dtype != object else deepcopy(state)


def decode(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    kind, content = stored
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "dict":
        return {decode(key): decode(item) for key, item in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(decode(item) for item in content)
    dtype, shape, data = content
    array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
    if kind == "tensor":
        return import_extra("torch", "torch").from_numpy(array)
    return array if kind == "array" else array[()]


def _encode_array(value: Any) -> list[Any]:
    array = as_array(value)
    if array.dtype.kind not in "biufcSU":
        raise UsageError(f"an array of {array.dtype} cannot be stored in a connector's state")
    return [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]
