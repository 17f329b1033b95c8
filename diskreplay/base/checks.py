"""Checks on the arguments of public calls. Each returns the value in its plain form."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Annotated, Any

import numpy as np

from diskreplay.batch import Array
from diskreplay.errors import UsageError

# Arguments that take too many types to list. The reference shows them by these names.
ArrayLike = Annotated[Any, "ArrayLike"]
Json = Annotated[Any, "JSON"]
Step = Annotated[Any, "Step"]

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_PLAIN = {np.ndarray, bool, int, float}
_DEEPEST_LIST = 20  # More than any field has dimensions.


def whole(name: str, value: Any, least: int = 1) -> int:
    found = value if type(value) is int else integer(value)
    if found is None or not least <= found < 2**63:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return found


def number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    is_real = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    if not (is_real and math.isfinite(value) and least <= value <= most):
        bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise UsageError(f"{name} must be a finite number {bounds}, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def byte_size(name: str, value: Any) -> int:
    """A count of bytes, given as a number or as text such as "512MB" or "2GiB"."""
    if not isinstance(value, str):
        return int(number(name, value))
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?|)b?\s*", value.lower())
    if not match:
        raise UsageError(f"{name} must be a size such as '512MB', not {value!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def as_array(value: Any) -> Array:
    """A NumPy array of an array, a list, a number, or a tensor on any device."""
    if type(value) is not np.ndarray:
        refuse_masked(value)
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        value = np.asarray(value)
    # NumPy has no bfloat16, nor JAX's other small floats. float32 holds each value exactly.
    is_foreign = value.dtype.isbuiltin == 2 and "float" in value.dtype.name
    return value.astype(np.float32) if is_foreign else value


def is_tensor(value: Any) -> bool:
    """Whether it is PyTorch's or JAX's. NumPy cannot always convert those inside a list."""
    return hasattr(value, "detach") or hasattr(value, "block_until_ready")


def refuse_masked(value: Any) -> None:
    """NumPy drops a mask without a word, also from an array inside lists."""
    level = [value]
    for _ in range(_DEEPEST_LIST):
        kinds = set(map(type, level)) - _PLAIN
        if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
            raise UsageError(
                "a masked array would lose its mask; give array.filled(value) or array.compressed()"
            )
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            return
        level = [item for each in level if isinstance(each, list | tuple) for item in each]


def misfits(value: Any, kinds: str, depth: int = 0) -> Iterator[Any]:
    """The innermost parts of a value whose dtype is not of one of NumPy's `kinds`."""
    holds_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    if holds_objects or isinstance(value, list | tuple):
        for each in value if depth < _DEEPEST_LIST else ():
            yield from misfits(each, kinds, depth + 1)
    else:
        with suppress(TypeError, ValueError, RuntimeError):
            yield from [value] * (as_array(value).dtype.kind not in kinds)


def numbers(name: str, value: Any, kinds: str, what: str) -> Array:
    """An array whose dtype is of one of NumPy's `kinds`, from any collection."""
    if (
        isinstance(value, Iterable)
        and not hasattr(value, "shape")
        and not isinstance(value, str | bytes)
    ):
        value = [as_array(each) if is_tensor(each) else each for each in value]
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be {what}: {error}") from None
    if array.size and array.dtype.kind not in kinds:
        bad = next(misfits(value, kinds), value)
        raise UsageError(f"{name} must be {what}, not {array.dtype} values: {bad!r:.80}")
    return array


def id_array(name: str, value: Any) -> Array:
    return as_int64(numbers(name, value, "iu", "whole numbers"))


def as_int64(array: Array) -> Array:
    """A number that is too large becomes the largest, where a cast would make it negative."""
    if array.dtype.kind == "u" and array.itemsize == 8:
        array = np.asarray(np.minimum(array, np.uint64(2**63 - 1)))
    return array.astype(np.int64, copy=False)


def priority_array(value: Any, ids: Array | None = None) -> Array:
    """Finite, non-negative float64 priorities. `ids`, of the same size, name a bad one."""
    values = numbers("priorities", value, "fiu", "numbers").astype(np.float64, copy=False)
    if values.size and not (values.min() >= 0 and values.max() < np.inf):
        bad = int(np.argmin(np.isfinite(values) & (values >= 0)))
        named = ids is not None and ids.size and ids.size % values.size == 0
        owner = f" of id {ids.flat[bad * (ids.size // values.size)]}" if named else ""  # type: ignore[union-attr]
        raise UsageError(
            f"the priority{owner} is {values.flat[bad]}; it must be finite and not negative"
        )
    return values


def json_value(name: str, value: Any) -> Any:
    """A private copy of `value` as JSON would return it. NumPy values become plain ones."""
    try:
        return json.loads(json.dumps(value, default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} must be JSON: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} values are not")


def seed(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < 2**128:
        raise UsageError(f"seed must be a whole number from 0 to 2**128 - 1, not {value!r}")
    return int(value)


def spread(name: str, values: Array, shape: tuple[int, ...]) -> Array:
    """Values of shape [], [n] or [n, 1] over ids of shape [n, ...]."""
    if values.ndim > len(shape) and values.shape[-1] == 1:
        values = values[..., 0]
    padded = values.shape + (1,) * (len(shape) - values.ndim)
    if values.ndim and padded != shape and padded != shape[:1] + (1,) * (len(shape) - 1):
        raise UsageError(f"{name} of shape {values.shape} do not fit ids of shape {shape}")
    return np.broadcast_to(values.reshape(padded), shape)


def label(what: str, value: Any) -> int | str:
    """The name of a stream, an environment or an agent."""
    if isinstance(value, str):
        return str(value)
    if (number := integer(value)) is None:
        raise UsageError(f"{what} must be a whole number or text, not {value!r}")
    return number


def integer(value: Any) -> int | None:
    """The int in a Python or NumPy integer, or in an array or a tensor with no dimensions."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.ma.MaskedArray):
        value = value.item()
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None


def reusable(value: Any) -> Any:
    """With lists in place of iterators, for an argument that is read for each batch or store."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: reusable(item) for key, item in value.items()}
    return list(value) if isinstance(value, Iterator) else value


def mapping(name: str, value: Any) -> dict[str, Any]:
    """A copy of an optional mapping. Its values may be secret, so none is quoted."""
    if not isinstance(value, Mapping | None):
        raise UsageError(f"{name} must be a mapping, not {type(value).__name__}")
    return dict(value or {})
