"""From Gymnasium's spaces and their members to fields, values and JSON."""

import json
from typing import Any

import numpy as np
from gymnasium import spaces

from diskreplay.base import checks
from diskreplay.batch import map_leaves
from diskreplay.errors import UsageError
from diskreplay.schema.field import Field

# A space is kept with every episode, so one with bounds for each pixel is left out.
MAX_JSON_CHARACTERS = 2048

_ARRAYS: Any = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def ragged_fields(space: Any, name: str) -> dict[str, Field]:
    """The fields that no first step could reveal. Refuses a space that cannot be stored."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [ragged_fields(part, f"{name}/{key}") for key, part in _parts(space).items()]
        return {path: field for part in parts for path, field in part.items()}
    if isinstance(space, spaces.Sequence) and isinstance(space.feature_space, _ARRAYS):
        return {name: _ragged_field(space.feature_space)}
    if isinstance(space, spaces.Graph):
        return {f"{name}/{key}": _ragged_field(part) for key, part in _graph_parts(space).items()}
    if isinstance(space, spaces.Sequence | spaces.OneOf):
        raise UsageError(
            f"{name} has the space {space}, whose members have no fixed set of fields; "
            "wrap the environment so that it has arrays, text, or dicts and tuples of them"
        )
    return {}


def array_shapes(space: Any, name: str) -> dict[str, tuple[int, ...]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = [array_shapes(part, f"{name}/{key}") for key, part in _parts(space).items()]
        return {path: shape for part in parts for path, shape in part.items()}
    return {name: space.shape} if isinstance(space, _ARRAYS) else {}


def conform(space: Any, value: Any) -> Any:
    """A private copy of a member of `space`, in the space's dtypes."""
    if isinstance(space, _ARRAYS):
        return _as_array(value, space.dtype, space.shape)
    if isinstance(space, spaces.Dict):
        known = {key: conform(part, value[key]) for key, part in space.spaces.items()}
        return known | {key: _copy(part) for key, part in value.items() if key not in known}
    if isinstance(space, spaces.Tuple):
        return tuple(conform(*pair) for pair in zip(space.spaces, value, strict=True))
    if isinstance(space, spaces.Sequence):
        return _as_rows(space.feature_space, value)
    if isinstance(space, spaces.Graph):
        parts = _graph_parts(space)
        return {key: _as_rows(part, getattr(value, key)) for key, part in parts.items()}
    return _copy(value)


def conform_batch(space: Any, values: Any, count: int) -> Any:
    """As `conform`, for a vector environment. Values that differ in size come as lists."""
    if isinstance(space, _ARRAYS):
        return _as_array(values, space.dtype, (count, *space.shape))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = {k: conform_batch(part, values[k], count) for k, part in _parts(space).items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    return map_leaves(lambda *rows: list(rows), *(conform(space, value) for value in values))


def space_json(space: Any) -> str | None:
    """The text that Minari keeps for a space, if it has one and that is short."""
    try:
        text = json.dumps(_describe(space), default=lambda value: value.tolist())
    except LookupError:
        return None
    return text if len(text) <= MAX_JSON_CHARACTERS else None


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "subspaces": {k: _describe(v) for k, v in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": [_describe(part) for part in space.spaces]}
    if isinstance(space, spaces.Text):
        lengths = {"max_length": space.max_length, "min_length": space.min_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "dtype": dtype, "start": space.start, "n": space.n}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "dtype": dtype, "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.Box) and space.low.size <= MAX_JSON_CHARACTERS:
        bounds = {"low": space.low, "high": space.high}
        return {"type": "Box", "dtype": dtype, "shape": space.shape, **bounds}
    raise LookupError(space)


def _parts(space: Any) -> dict[Any, Any]:
    return dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _graph_parts(space: Any) -> dict[str, Any]:
    if space.edge_space is None:
        return {"nodes": space.node_space}
    links = spaces.Box(0, 2**62, (2,), np.int64)
    return {"nodes": space.node_space, "edges": space.edge_space, "edge_links": links}


def _ragged_field(element: Any) -> Field:
    return Field((None, *element.shape), element.dtype)


def _as_rows(element: Any, rows: Any) -> Any:
    rows = [] if rows is None else rows
    return _as_array(rows, element.dtype, (len(rows), *element.shape))


def _as_array(value: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Floats may round. A value that the space cannot hold is left for the store to judge."""
    array = checks.as_array(value)
    if array.shape != shape and array.size == np.prod(shape) and _squeezes_to(array.shape, shape):
        array = array.reshape(shape)
    if array.dtype == dtype or array.dtype.kind not in "biuf":
        return array.copy()
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    is_kept = np.isfinite(cast) == np.isfinite(array) if cast.dtype.kind == "f" else cast == array
    return cast if is_kept.all() else array.copy()


def _squeezes_to(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return 0 in given or [n for n in given if n != 1] == [n for n in wanted if n != 1]


def _copy(value: Any) -> Any:
    return map_leaves(
        lambda leaf: leaf if isinstance(leaf, str) else checks.as_array(leaf).copy(), value
    )
